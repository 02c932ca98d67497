"""`doctor` on a dump of 20,000 Workloads, a fifth of them pending."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import yaml

from backstop_sandbox.sandbox import PROGRAM
from bench import fleet
from bench.common import figure

NODES, PENDING = 4000, 4000


def dump():
    yield from fleet.queues(NODES, gangs=False)
    yield from (item for index in range(NODES) for item in fleet.jobs(index) if item["kind"] == "Workload")
    for index in range(PENDING):
        item = fleet.workload(
            f"p{index}", f"owner-{index % fleet.OWNERS}", (1, 2, 4, 8)[index // 50 % 4], admitted=False
        )
        item["spec"]["priority"] = index // 200 % 3
        yield item


async def run(options):
    # kubectl leaves the managed fields out.
    items = json.loads(json.dumps([{**item, "metadata": item["metadata"] | {"managedFields": []}} for item in dump()]))
    listing = {"apiVersion": "v1", "kind": "List", "items": items}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (
            ("JSON", json.dumps(listing, indent=4)),
            ("YAML", yaml.dump(listing, Dumper=yaml.CSafeDumper)),
        ):
            Path(folder, "dump").write_text(text)
            began = time.monotonic()
            result = subprocess.run(
                [*PROGRAM, "doctor", "-f", f"{folder}/dump", "-o", "json"], capture_output=True, check=False
            )
            took = time.monotonic() - began
            assert len(json.loads(result.stdout)["pending"]) == PENDING
            yield figure(f"20,000 Workloads as {len(text) >> 20} MiB of {name}", took, "s")
