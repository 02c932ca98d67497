"""Each generation of NVIDIA's driver, through the real pynvml."""

import shutil

import pytest

from backstop_agent.nvidia.nvml import Prober
from backstop_agent.nvidia.source import NvmlSource, pausing_label
from backstop_agent.source import Situation
from backstop_core.settings_file import LiveSettings
from backstop_sandbox import tools
from backstop_sandbox.hardware import Hardware, write
from tests.support.agent.rig import Rig

A = Hardware.gpu_address
every_driver = pytest.mark.parametrize("driver", tools.DRIVERS)


@pytest.fixture
def driver():
    return tools.DRIVERS[-1]


@pytest.fixture
async def rig(hardware, driver):
    made = Rig(hardware, Prober([await tools.build_nvml(driver)]))
    yield made
    await made.prober.stop()


async def watch(rig, polls=4):
    rig.judge(await rig.prober.probe(20), polls)
    rig.grant()
    return rig.faults


@every_driver
async def test_a_reset_after_a_memory_error_is_seen(rig, driver):
    await watch(rig)
    rig.log(f"NVRM: Xid (PCI:{A(2)}): 48, An uncorrectable double bit error")
    rig.hardware.set_gpu(2, {"ecc": "0 0 1 1", "remap": "0 1 1 0", "field.230": 1})
    await watch(rig, 100)
    assert rig.fence
    [fault] = [fault for fault in rig.health.stored().faults if fault.xid == 48]
    facts = (fault.needs, fault.uuid, fault.index, fault.serial, fault.model, fault.driver)
    assert facts == ("reset", rig.hardware.uuids[2], 2, "165002", "Simulated H100", f"{driver}.0.0")
    assert fault.line.endswith("48, An uncorrectable double bit error")
    rig.hardware.mend()
    assert await watch(rig, 26) == []


@every_driver
async def test_an_old_memory_error_that_awaits_no_reset_fences_nothing(rig):
    rig.hardware.set_gpu(2, {"ecc": "0 0 1 1"})
    assert (await watch(rig), rig.fence) == ([(A(2), "degraded", "UncorrectableEcc")], None)


@every_driver
async def test_a_fatal_line_from_weeks_ago_yields_to_a_gpu_that_is_well(rig):
    rig.log(f"NVRM: Xid (PCI:{A(2)}): 119, Timeout waiting for RPC from GSP!", age=30 * 86400)
    assert await watch(rig, 26) == []


@every_driver
async def test_a_gpu_that_has_not_joined_the_fabric(rig):
    rig.hardware.set_gpu(2, {"fabric": "2 0 0"})
    assert await watch(rig) == [(A(2), "failed", "FabricDown")]


@pytest.mark.parametrize(
    ("mask", "severity"),
    [(0x1, "degraded"), (0x4, "degraded"), (0x10, "failed"), (0x40, "degraded"), (0x200, "failed"), (0x11AA, None)],
)
async def test_the_fabrics_health_mask(rig, mask, severity):
    rig.hardware.set_gpu(2, {"fabric": f"3 0 {mask}"})
    assert [fault[1] for fault in await watch(rig)] == ([severity] if severity else [])


@pytest.mark.parametrize("error", [7, 10, 17, 19, 27, 999])
async def test_one_query_that_fails_is_unknown_and_hides_no_other(rig, error):
    rig.hardware.set_gpu(2, {"ecc": f"!{error}"})
    assert await watch(rig) == []
    told = rig.conditions()["GPUUnhealthy"]
    assert (told["status"], f"{A(2)} (ecc_uncorrected: error {error})" in told["message"]) == ("Unknown", True)
    rig.hardware.set_gpu(2, {"remap": "0 1 0 1"})
    assert await watch(rig) == [(A(2), "failed", "RemapFailed")]


async def test_a_fault_does_not_end_while_its_query_fails(rig):
    rig.hardware.set_gpu(2, {"remap": "0 1 0 1"})
    await watch(rig)
    rig.hardware.set_gpu(2, {"remap": "!999"})
    assert await watch(rig, 100) == [(A(2), "failed", "RemapFailed")]


async def test_a_cold_start_may_outlast_the_deadline_of_a_query(rig):
    write(rig.hardware.nvml / "cold_start_ms", 2500)
    probe = await rig.prober.probe(2, slow_start=60)
    assert (probe.hung_on, len(probe.gpus)) == (None, 8)


def source_of(rig, labels):
    return NvmlSource(
        rig.prober,
        rig.hardware.sysfs,
        0,
        lambda: Situation(rig.health, labels, rig.settings.detection),
        LiveSettings(None),
    )


@pytest.mark.parametrize("persistent", [0, 1])
async def test_without_persistence_mode_the_polls_are_spaced_out(rig, persistent):
    write(rig.hardware.nvml / "cold_start_ms", 100)
    rig.hardware.set_gpu(0, {"persistent": persistent})
    assert ((await source_of(rig, {}).poll()).rest >= 1) == (not persistent)


async def test_links_get_their_time_to_train_after_a_pause(rig):
    labels = {"nvidia.com/gpu.deploy.client": "paused-for-driver-upgrade"}
    source = source_of(rig, labels)
    assert "closed" in (await source.poll()).error
    labels.clear()
    rig.hardware.set_gpu(0, {"fabric": "2 0 0"})
    assert [finding.muted for finding in (await source.poll()).findings] == [True]


@pytest.mark.parametrize(
    ("component", "value", "pauses"),
    [
        ("client", "paused-for-driver-upgrade", True),
        ("device-plugin", "custom_paused-for-driver-upgrade", True),
        ("dcgm", "paused-for-mig-change", True),
        ("client", "false", True),
        ("device-plugin", "false", False),
        ("client", "true", False),
    ],
)
def test_the_labels_that_ask_us_to_let_go(component, value, pauses):
    assert bool(pausing_label({f"nvidia.com/gpu.deploy.{component}": value})) == pauses


@pytest.mark.parametrize(
    "folder",
    ["usr/lib/x86_64-linux-gnu/nvidia/current", "usr/lib/nvidia/tesla", "usr/local/glibc/usr/lib"],
    ids=["Debian", "Bottlerocket", "Talos"],
)
async def test_the_library_is_found_below_the_hosts_root(folder, hardware, nvml_library, tmp_path):
    shutil.copytree(nvml_library, tmp_path / "host" / folder)
    prober = Prober([tmp_path / "host"])
    try:
        assert len((await prober.probe(20)).gpus) == 8
    finally:
        await prober.stop()
