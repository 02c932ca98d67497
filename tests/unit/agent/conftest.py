import pytest

from backstop_agent.nvidia.nvml import Prober
from backstop_sandbox import tools
from backstop_sandbox.hardware import Hardware
from tests.support.agent.rig import Rig


@pytest.fixture(scope="session")
async def nvml_library():
    return await tools.build_nvml()


@pytest.fixture
def hardware(tmp_path, monkeypatch):
    machine = Hardware(tmp_path, "test")
    monkeypatch.setenv("SIMULATED_NVML", str(machine.nvml))
    yield machine
    machine.close()


@pytest.fixture
async def prober(hardware, nvml_library):
    """The real pynvml, in the agent's own child process, over simulated hardware."""
    made = Prober([nvml_library])
    yield made
    await made.stop()


@pytest.fixture
def rig(hardware, prober):
    return Rig(hardware, prober)
