"""What the messages of NIC drivers mean. docs/reference/detection.md is generated from these tables."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from backstop_agent import pcie
from backstop_agent.readings import ADDRESS, Logged, PcieLink, Recovered, logged_fault, pci_device
from backstop_core.faults import Fault, Severity
from backstop_core.settings import Detection
from backstop_core.text import duration, printable

Rules = tuple[tuple[str, Severity, str], ...]
"""A pattern, a severity and a reason. The first that matches counts."""

MAY_RECOVER = "NicFirmware"
"""The driver may get over this by itself, so it fences only on a grant, and ends once the card's ports are well."""
DEAD, TIMEOUT, REFUSED = "NicDead", "NicTimeout", "NicProbeFailed"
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
    ("NETDEV WATCHDOG|TX timeout detected|RX timeout on channel", "degraded", TIMEOUT),
    ("Detected insufficient power on the PCIe slot", "info", "NicPower"),
    (r"Firmware over [0-9]+ MS in \S+ state|mlx5_(?:init|load)_one failed", "degraded", REFUSED),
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
ANY_DRIVER: Rules = ((r"^probe (?:of \S+|with driver \w+) failed with error", "degraded", REFUSED),)
NAMES = "mlx[45]_(?:core|en|ib)|infiniband|efa|bnxt_(?:en|re)|ice|irdma|i40e|ixgbe|ionic|ena|gve|hfi1"
DRIVER = re.compile(rf"(?:{NAMES}):? (?:[0-9a-f]{{4}}|probe of |\w+: )")
"""The start of a message from a NIC's driver, whether or not we have a table for it."""
_OF_CARD = re.compile(rf"(\w+)(?::(?= probe of {ADDRESS})| {ADDRESS}(?: \S+)?:) (.*)")
_NARROW = re.compile(r".* limited by .*? x([0-9]{1,2}) link at .*\(capable of .*? x([0-9]{1,2}) link\)")
_LINK = re.compile(rf"(?:{NAMES}) ({ADDRESS}):? (\S+): (?:NIC )?Link (?:is )?(?i:(up)|down)\b")
MAX_LINKS = 256


def meaning(message: str) -> Logged | None:
    if not (match := _OF_CARD.match(message)):
        return None
    driver, device, text = match[1], pci_device(match[2] or match[3]) or "", match[4]
    if RECOVERED.search(text):
        return Recovered(device, nic=True)
    if narrow := _NARROW.match(text):
        link = PcieLink("", int(narrow[1]), int(narrow[2]))
        words = f"The PCIe link runs x{link.width}, and the card has {link.max_width} lanes"
        is_narrow = link.width < pcie.expected_width(link)
        return logged_fault(device, "nic", "degraded", "NicPcieNarrow", words) if is_narrow else None
    for rule, severity, reason in (*BY_DRIVER.get(driver, ()), *ANY_DRIVER):
        if re.search(rule, text):
            fault = logged_fault(device, "nic", severity, reason, text)
            return replace(fault, needs_grant=True, clears="passing") if reason == MAY_RECOVER else fault
    return None


class Links:
    """What the log has shown of each link. It only ever degrades a card.

    A driver also logs "Link down" when a port is switched on, and for a pod's virtual function. So the fence for a link
    is left to sysfs, which can tell those apart.
    """

    def __init__(self) -> None:
        self.timed_out = "", 0.0
        """The card whose queue last timed out, and when."""
        self._is_up: dict[str, bool] = {}
        self._drops: dict[str, list[float]] = {}
        self._lost: dict[str, Fault] = {}

    def note(self, found: Logged | None, at: float) -> None:
        if isinstance(found, Fault) and found.reason == TIMEOUT:
            self.timed_out = found.device, at

    def read(self, message: str, at: float, settings: Detection) -> Fault | None:
        if not (match := _LINK.match(message)) or (match[1] not in self._is_up and len(self._is_up) >= MAX_LINKS):
            return None
        function, device, name, is_up = match[1], match[2], match[3], bool(match[4])
        was_up, self._is_up[function] = self._is_up.get(function), is_up
        if is_up:
            self._lost.pop(function, None)
        if is_up or not was_up:
            return None
        lost = logged_fault(device, "nic", "degraded", "LinkLost", f"Port {name} went down, and did not come up again")
        self._lost[function] = replace(lost, line=printable(message, 300))
        recent = (earlier for earlier in self._drops.get(function, ()) if 0 <= at - earlier <= settings.flap_window)
        drops = self._drops[function] = [*recent, at][-settings.flaps :]
        words = f"Port {name} dropped {len(drops)} times in {duration(settings.flap_window)}"
        return logged_fault(device, "nic", "degraded", "LinkFlapping", words) if len(drops) >= settings.flaps else None

    def lost(self) -> Iterator[Fault]:
        """For the end of a saved log: the links that were up, and are down."""
        yield from self._lost.values()
