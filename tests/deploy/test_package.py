"""The package as others install it, run from outside the checkout. This needs a package index."""

import os
import subprocess
import sys

import pytest

from tests.support.project import ROOT

XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, name=x, GPU has fallen off the bus.\n"

pytestmark = pytest.mark.long


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_scan_doctor_and_demo(source, tmp_path):
    def run(*command, status=0):
        env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "KUBECONFIG")}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    wanted, program = f"git+file://localhost{ROOT}", tmp_path / "venv/bin/gpu-backstop"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT)
        wanted = next(tmp_path.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "venv", "venv")
    run(tmp_path / "venv/bin/pip", "install", "--no-compile", f"gpu-backstop[sandbox] @ {wanted}")
    (tmp_path / "kernel.log").write_text(XID)
    (tmp_path / "queues.yaml").write_text((ROOT / "docs/example.yaml").read_text())

    assert "fallen off the bus" in run(program, "scan", "--kmsg", "kernel.log", status=1)
    assert "recovers" in run(program, "doctor", "-f", "queues.yaml")
    assert "with no Job retry spent" in run(program, "demo")
