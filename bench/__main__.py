"""`make bench`: runs the parts, prints a table and writes bench/out/results.json."""

import argparse
import importlib
import json
import os
import platform
import sys
from pathlib import Path

from backstop_core.service import run_until_signal
from bench.common import OUT

PARTS = (
    "losses",
    "fence",
    "replace",
    "volcano",
    "planning",
    "scale",
    "agent",
    "year",
    "endurance",
    "commands",
    "history",
    "repair",
)
EXTRAS = ("picture",)


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS + EXTRAS)}")
    parser.add_argument("--trace", type=Path, help="InfiniteHBD's fault_trace.json. Default: a synthetic trace")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--smoke", action="store_true", help="a few short trials, to see that the long parts run")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, *EXTRAS}:
        parser.error(f"no part named {unknown.pop()}")
    if options.trace and not options.trace.is_file():
        parser.error(f"{options.trace}: no such file")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    OUT.mkdir(exist_ok=True)
    file, rows = OUT / "results.json", []
    results = json.loads(file.read_text()) if file.exists() else {}

    async def run() -> None:
        for part in options.parts or PARTS:
            print(f"Running {part}...", file=sys.stderr)
            found = []
            async for row in importlib.import_module(f"bench.{part}").run(options):
                print(f"  {row.name}: {row.value} {row.unit}", file=sys.stderr)
                found.append(row)
            machine = {"cores": os.cpu_count(), "python": platform.python_version()}
            results[part] = {**machine, "rows": [row._asdict() for row in found]}
            file.write_text(json.dumps(results, indent=2))
            rows.extend((part, row) for row in found)

    finished = run_until_signal(run())
    width = max((len(row.name) for _, row in rows), default=0)
    for part, row in rows:
        target = "" if row.met is None else f"{'met' if row.met else 'MISSED'}: {row.target}"
        print(f"{part:10} {row.name:{width}}  {row.value!s:>10} {row.unit:10} {target}".rstrip())
    print(f"Written to {file}")
    return 130 if not finished else any(row.met is False for _, row in rows)


sys.exit(main())
