"""What the messages of NIC drivers mean. docs/detection.md is generated from these tables."""

import re

from backstop_core.faults import Severity

Rules = tuple[tuple[str, Severity, str], ...]
"""A pattern, a severity and a reason. The first that matches counts."""

MAY_RECOVER = "NicFirmware"
"""The driver may get over this by itself, so it fences only on a grant, and ends once the card's ports are well."""
DEAD = "NicDead"
RECOVERED = re.compile("health (?:recovery succeeded|revovery succeded)")
"""Older kernels have the second spelling."""

MLX5: Rules = (
    ("health recovery (?:failed|flow aborted)|Driver is in error state. Unloading", "failed", DEAD),
    ("device's health compromised", "failed", MAY_RECOVER),
    ("unrecoverable hardware error", "failed", MAY_RECOVER),
    ("timeout. Will cause a leak of a command resource", "failed", MAY_RECOVER),
    ("Fatal error [0-9]+ detected", "degraded", "NicFatalSensor"),
    ("Port module event.*High Temperature", "degraded", "NicModuleHot"),
    ("Port module event.*Cable unplugged", "info", "NicCableUnplugged"),
    ("NETDEV WATCHDOG|TX timeout detected|RX timeout on channel", "degraded", "NicTimeout"),
    ("Detected insufficient power on the PCIe slot", "info", "NicPower"),
)
EFA: Rules = (
    ("didn't send any completion for admin cmd|didn't receive any MSI-X interrupt", "failed", DEAD),
    (r"Wait for completion \(polling\) timeout|Admin queue is closed", "failed", DEAD),
)
BROADCOM: Rules = (
    ("Firmware reset aborted|FW STALL Detected", "failed", DEAD),
    ("Non-fatal firmware reset event", "info", "NicFirmwareReset"),
    ("Fatal firmware reset event|Firmware fatal reset event", "degraded", "NicFirmwareReset"),
)
BY_DRIVER = {"mlx5_core": MLX5, "efa": EFA, "bnxt_en": BROADCOM}


def meaning(driver: str, text: str) -> tuple[Severity, str] | None:
    return next(((severity, reason) for rule, severity, reason in BY_DRIVER[driver] if re.search(rule, text)), None)
