"""`doctor` warns of a grace period that torchrun will cut short."""

import json

import pytest

from backstop_sandbox import objects
from tests.support.project import ROOT

VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def as_list(items):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def warnings(cli, *files):
    found = json.loads(cli("doctor", *(f"-f{file}" for file in files), "-o", "json").stdout)["findings"]
    return [finding["object"] for finding in found if finding["code"] == "grace-cut-short"]


CASES = {
    "plain": (600, {"command": ["torchrun", "train.py"]}, True),
    "in-a-shell": (600, {"command": ["sh", "-c"], "args": ["cd /work && /opt/bin/torchrun train.py"]}, True),
    "in-a-script": (600, {"command": ["sh", "-c"], "args": ["set -e\ntorchrun train.py"]}, True),
    "as-a-module": (600, {"command": ["python", "-m", "torch.distributed.run", "train.py"]}, True),
    "too-short": (600, {"command": ["torchrun", "--shutdown-timeout", "20", "train.py"]}, True),
    "default-grace": (30, {"command": ["torchrun", "train.py"]}, False),
    "by-flag": (600, {"command": ["torchrun", "--shutdown-timeout", "590", "train.py"]}, False),
    "by-variable": (600, {"command": ["torchrun"], "env": [{"name": VARIABLE, "value": "590"}]}, False),
    "from-a-secret": (600, {"command": ["torchrun"], "env": [{"name": VARIABLE, "valueFrom": {}}]}, False),
    "exported": (600, {"command": ["sh", "-c", f"export {VARIABLE}=590; torchrun train.py"]}, False),
    "another-program": (600, {"command": ["python", "train.py"]}, False),
}


@pytest.fixture
def queues(tmp_path):
    (file := tmp_path / "queues.json").write_text(as_list([objects.flavor(), *objects.queue("guaranteed", 999)]))
    return file


def test_each_way_to_start_it(cli, tmp_path, queues):
    jobs = [objects.job(name, "guaranteed", pod={"grace": grace}) for name, (grace, _, _) in CASES.items()]
    for job, (_, container, _) in zip(jobs, CASES.values(), strict=True):
        job["spec"]["template"]["spec"]["containers"][0] |= container
    (file := tmp_path / "jobs.json").write_text(as_list(jobs))
    assert warnings(cli, queues, file) == sorted(f"Job/default/{name}" for name, case in CASES.items() if case[2])


@pytest.mark.parametrize("has_timeout", [True, False])
def test_the_example_needs_its_timeout(cli, tmp_path, queues, has_timeout):
    text = (ROOT / "docs" / "jobs" / "trainer" / "job.yaml").read_text()
    (file := tmp_path / "job.yaml").write_text(text if has_timeout else text.replace(VARIABLE, "OTHER"))
    assert bool(warnings(cli, queues, file)) != has_timeout
