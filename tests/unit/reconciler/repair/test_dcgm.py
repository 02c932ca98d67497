"""From the shipped verification's scripts and the output of `dcgmi diag` to the verdict."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.repair import dcgm, verification
from tests.support import chart
from tests.support.planner.repairs import Fleet

ODD = {"warning": "odd", "error_id": 3}
OFF = {"warning": "Persistence mode for GPU 0 is disabled.", "error_id": 29}


def category(*results, name="Hardware"):
    numbered = [
        result
        and {"entity_group": "GPU", "entity_id": n} | (result if isinstance(result, dict) else {"status": result})
        for n, result in enumerate(results)
    ]
    return {"category": name, "tests": [{"name": "memory", "results": numbered}]}


def diagnosis(*categories, key="DCGM Diagnostic", **more):
    return json.dumps({key: {"test_categories": categories, **more}})


def software(status, warning):
    return category({"status": status, "warnings": [warning]}, name="Deployment")


def summed(status, *warnings):
    found = category("Pass", "Pass")
    found["tests"][0]["test_summary"] = {"status": status, "warnings": warnings}
    return found


def verdict(has_succeeded, message):
    pod = Pod("", "", "", {}, state="succeeded" if has_succeeded else "failed", termination_message=message)
    return verification.verdict(pod, Fleet().gpus)


BOTH = category("Pass", "Pass")
CASES = {
    "all pass": (diagnosis(BOTH), 0, "passed", ""),
    "DCGM 3": (diagnosis(BOTH, key="DCGM GPU Diagnostic").replace("entity_id", "gpu_id"), 0, "passed", ""),
    "one fails": (diagnosis(category("Pass", "Fail")), 226, "failed", "1 Fail memory"),
    "one is skipped": (diagnosis(category("Pass", "Skip")), 0, "failed", "no pass for b"),
    "one warns": (diagnosis(category("Pass", "Warn")), 0, "failed", "no pass for b"),
    "one is missing": (diagnosis(category("Pass")), 0, "failed", "no pass for b"),
    "an error without a failed test": (diagnosis(BOTH), 205, "failed", "exited with 205"),
    "an unexplained 226": (diagnosis(BOTH), 226, "failed", "exited with 226"),
    "it broke off": (diagnosis(BOTH, runtime_error="killed"), 0, "failed", "killed"),
    "it was killed": ("", 137, "failed", "exited with 137"),
    "persistence mode is off": (diagnosis(software("Warn", OFF), BOTH), 226, "passed", ""),
    "that, and a failure": (diagnosis(software("Warn", OFF), category("Pass", "Fail")), 226, "failed", "1 Fail"),
    "another warning": (diagnosis(software("Warn", ODD), BOTH), 226, "failed", "odd"),
    "that, and a failure of no GPU's": (diagnosis(software("Warn", OFF), summed("Fail")), 226, "failed", "node Fail"),
    "that, and an error of no GPU's": (diagnosis(software("Warn", OFF), summed("Pass", ODD)), 226, "failed", "226"),
    "a summary that adds nothing": (diagnosis(software("Warn", OFF), summed("Pass")), 226, "passed", ""),
    "DCGM 3's software check": (diagnosis(software("Fail", {"warnings": "Corrupt"}), BOTH), 226, "failed", "Corrupt"),
    "DCGM 3's gaps": (diagnosis(category(None, "Pass"), BOTH), 0, "passed", ""),
    "only software checks": (diagnosis(category("Pass", "Pass", name="Deployment")), 0, "not-run", "no test"),
    "no host engine": ("Error: unable to establish a connection", 235, "not-run", "unable to establish"),
    "no library": (diagnosis(runtime_error="Cannot load NVML"), 200, "not-run", "Cannot load NVML"),
    "no dcgmi": ("", 127, "not-run", "exited with 127"),
}


@pytest.mark.parametrize(("text", "exit_code", "outcome", "words"), CASES.values(), ids=CASES)
def test_from_dcgmis_output_to_the_verdict(text, exit_code, outcome, words):
    has_succeeded, lines = dcgm.verdicts(text, exit_code)
    found = verdict(has_succeeded, "\n".join(lines))
    assert (found.outcome, words in found.why) == (outcome, True)


def program(file, script):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)


@pytest.mark.parametrize(
    ("root", "folder", "mig", "outcome"),
    [
        ("run/nvidia/driver", "usr/lib/x86_64-linux-gnu", "Disabled", "passed"),
        ("", "usr/lib64", "[N/A]", "passed"),
        ("driver", "lib64", "Disabled", "passed"),
        ("run/nvidia/driver", "usr/lib/x86_64-linux-gnu", "Enabled", "skipped"),
        ("elsewhere", "lib", "Disabled", "not-run"),
    ],
    ids=["the Operator's driver", "the host's", "GKE's", "MIG", "no driver"],
)
async def test_the_shipped_pod_finds_the_driver_with_no_runtime_class(tmp_path, root, folder, mig, outcome):
    host, results, image, log = (tmp_path / name for name in ("host", "results", "image", "termination-log"))
    results.mkdir()
    for name in ("libnvidia-ml.so.1", "libcuda.so.1", "libc.so.6"):
        program(host / root / folder / name, "")
    program(host / root / "usr/bin/nvidia-smi", f"echo Disabled; echo '{mig}'")
    program(image / "nv-hostengine", "")
    sees_driver = 'cd "${LD_LIBRARY_PATH:-none}" && [ -e libnvidia-ml.so.1 -a -e libcuda.so.1 -a ! -e libc.so.6 ]'
    program(image / "dcgmi", f"{sees_driver} || {{ echo no NVML; exit 235; }}; echo '{diagnosis(BOTH)}'")
    for name in ("mkdir", "ln", "grep", "cat"):
        (image / name).symlink_to(f"/bin/{name}")
    (image / "gpu-backstop").symlink_to(Path(sys.executable).with_name("gpu-backstop"))
    rendered = await chart.template("--set=verification.dcgmImage=dcgm", "--show-only=templates/verification.yaml")
    [pod] = [item["template"]["spec"] for item in yaml.safe_load_all(rendered.stdout) if "template" in item]
    here = {"sh": "/bin/sh", "/host": host, "/results": results, "/dev/termination-log": log}

    ends = [
        subprocess.run([here.get(word, word) for word in container["command"]], env={"PATH": image}, check=False)
        for container in (*pod["initContainers"], *pod["containers"])
    ]

    assert (ends[0].returncode, verdict(ends[1].returncode == 0, log.read_text()).outcome) == (0, outcome)
    assert "runtimeClassName" not in pod
