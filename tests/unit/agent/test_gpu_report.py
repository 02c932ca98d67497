"""`make test-gpu` itself, on simulated GPUs and a stand-in for nvidia-smi."""

import contextlib
import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from backstop_agent.nvidia.nvml import Prober
from backstop_sandbox import tools
from backstop_sandbox.hardware import LOADS, Hardware
from tests.support.project import ROOT

XML = """<nvidia_smi_log><gpu id="00000000:1A:00.0"><product_name>Simulated H100</product_name><uuid>{uuid}</uuid>
<serial>165000</serial><minor_number>0</minor_number><persistence_mode>Enabled</persistence_mode>
<remapped_rows><remapped_row_corr>0</remapped_row_corr><remapped_row_unc>0</remapped_row_unc>
<remapped_row_pending>{pending}</remapped_row_pending><remapped_row_failure>No</remapped_row_failure></remapped_rows>
<utilization><gpu_util>97 %</gpu_util></utilization><retired_pages>N/A</retired_pages></gpu></nvidia_smi_log>"""


@pytest.mark.parametrize(
    ("gpus", "pending", "status", "words"),
    [
        (1, "No", 0, "No reading differs"),
        (1, "Yes", 1, "(0, 0, 1, 0) | DIFFERS"),
        (2, "No", 1, "NVML has 2"),
        (0, "No", 1, "No NVIDIA GPU"),
    ],
)
async def test_the_report(gpus, pending, status, words, tmp_path):
    with contextlib.closing(Hardware(tmp_path, "test", gpus)) as hardware:
        xml = XML.format(uuid="".join(hardware.uuids[:1]), pending=pending)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{xml}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {
        "PATH": str(tmp_path),
        "LD_LIBRARY_PATH": str(await tools.build_nvml()),
        "SIMULATED_NVML": str(hardware.nvml),
    }

    command = [sys.executable, "-m", "tests.environments.gpu.report", tmp_path / "nvml.json", "--polls=2", "--pause=0"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)

    assert (result.returncode, words in result.stdout + result.stderr) == (status, True), result
    assert "165000" not in result.stdout


@pytest.mark.parametrize("driver", tools.DRIVERS)
async def test_a_recording_replays_as_the_gpus_answered(driver, tmp_path, monkeypatch):
    library = await tools.build_nvml(driver)
    real, copy = (Hardware(tmp_path / name, name, count) for name, count in (("real", 2), ("copy", 1)))
    real.set_gpu(
        0, {**LOADS["spins"], "ecc": "5 6 1 2", "field.138.4294967295": 2**40, "remap": "!999", "fabric": None}
    )
    real.set_gpu(1, {"mig_mode": 1, "mig_slots": 7, "mig.0": "MIG-secret", "utilization": None, "nvlink.2": 0})
    env = {"LD_LIBRARY_PATH": str(library), "SIMULATED_NVML": str(real.nvml)}
    script = "import json; from tests.environments.gpu import recording; print(json.dumps(recording.record()))"
    text = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, check=True).stdout
    copy.replay(json.loads(text))

    seen = []
    for hardware in (real, copy):
        monkeypatch.setenv("SIMULATED_NVML", str(hardware.nvml))
        prober = Prober([library])
        seen.append([replace(gpu, uuid="", serial="", mig=len(gpu.mig)) for gpu in (await prober.probe(60)).gpus])
        await prober.stop()
        hardware.close()

    assert seen[0] == seen[1]
    assert (seen[1][0].load.nvlink, seen[1][0].unmeasured, seen[1][1].mig) == (2**40, {"remap": 999}, 1)
    assert not any(secret in text.decode() for secret in (*real.uuids, "165000", "MIG-secret"))
