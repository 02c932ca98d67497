"""Faults that the kernel logs with no Xid. The lines follow public reports and the drivers' sources."""

import pytest

from backstop_agent.commands import scan
from backstop_core.settings import Detection

NO_RECOVERY = "nvidia 0000:17:00.0: AER: can't recover (no error_detected callback)"
GAVE_UP = "pcieport 0000:16:02.0: AER: device recovery failed"
MLX5 = "mlx5_core 0000:86:00.0: "
CASES = {
    "refused at probe": (["nvidia: probe of 0006:00:00.0 failed with error -1"], "degraded", ["GpuProbeFailed"]),
    "refused at probe, on a new kernel": (
        ["nvidia 0006:00:00.0: probe with driver nvidia failed with error -1"], "degraded", ["GpuProbeFailed"],
    ),
    "a fatal PCIe error": (
        ["pcieport 0000:16:02.0: AER: Multiple Uncorrected (Fatal) error received: 0000:16:02.0", NO_RECOVERY, GAVE_UP],
        "failed", ["PcieFatal"],
    ),
    "containment": (
        ["pcieport 0000:16:02.0: DPC: containment event, status:0x0005", NO_RECOVERY, GAVE_UP], "failed", ["PcieFatal"],
    ),
    "containment of another device": (["pcieport 0000:16:02.0: DPC: containment event", GAVE_UP], "healthy", []),
    "a reset is required": (
        ["NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062)"],
        "degraded", ["ResetDemanded"],
    ),
    "NVLink training": (
        ["NVRM: knvlinkUpdatePostRxDetectLinkMask_IMPL: Failed to update Rx Detect Link mask!"],
        "degraded", ["NvLinkTraining"],
    ),
    "a NIC that recovers": (
        [f"{MLX5}timeout. Will cause a leak of a command resource", f"{MLX5}health recovery succeeded"], "healthy", [],
    ),
    "an AMD GPU in trouble": (["amdgpu 0000:46:00.0: {1}uncorrectable hardware error detected!"], "unknown", []),
    "no-break spaces": (["NVRM:\xa0Xid\xa0(PCI:0000:5d:00):\xa079,\xa0off the bus"], "failed", ["GpuLost"]),
}  # fmt: skip


@pytest.mark.parametrize(("lines", "status", "reasons"), CASES.values(), ids=CASES)
async def test_the_verdict(tmp_path, lines, status, reasons):
    (tmp_path / "log").write_text("".join(f"[ 40112.000101] {line}\n" for line in lines))
    found = await scan.scan(tmp_path / "log", None, Detection())
    assert (found.status, [fault.reason for fault in found.faults]) == (status, reasons)
