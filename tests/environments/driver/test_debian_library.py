"""NVIDIA's real NVML, from Debian's non-free section, on a machine with no GPU. Nothing is installed."""

import ctypes
import re
import subprocess

import pytest

from backstop_agent.nvidia.nvml import Prober
from backstop_sandbox import tools

DRIVER_NOT_LOADED = 9


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The package, unpacked. It comes from this machine's own Debian mirror."""
    folder = tmp_path_factory.mktemp("debian")
    mirrors = run("apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI) $(RELEASE)").splitlines()
    (folder / "sources.list").write_text(
        f"deb {next(line for line in mirrors if '-' not in line.split()[1])} non-free\n"
    )
    (folder / "lists/partial").mkdir(parents=True)
    places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": ""}
    apt = ["apt-get", *(f"--option=Dir::{name}={folder / place}" for name, place in places.items())]
    run(*apt, "update")
    run(*apt, "download", "libnvidia-ml1", cwd=folder)
    run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "root")
    return folder / "root"


async def test_it_is_found_in_debians_folder_and_says_that_no_driver_is_loaded(root):
    prober = Prober([root])
    try:
        assert (await prober.probe(60)).error == DRIVER_NOT_LOADED
    finally:
        await prober.stop()


async def test_the_simulation_has_just_those_of_our_calls_that_this_generation_has(root):
    real = next(root.rglob("libnvidia-ml.so.*.*"))
    simulated = await tools.build_nvml(int(real.name.split(".")[2])) / "libnvidia-ml.so.1"
    calls = set(re.findall(r"^(?:int |const char \*)(nvml\w+)\(", (tools.HERE / "nvml.c").read_text(), re.MULTILINE))
    theirs, ours = ({call for call in calls if hasattr(ctypes.CDLL(path), call)} for path in (real, simulated))
    assert "nvmlInitWithFlags" in theirs
    assert ours == theirs
