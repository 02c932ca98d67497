"""What the kernel's messages about the host's memory, drives and file systems mean.

A tenant's volume prints the same lines as the host's own disk, so a line about a disk is judged by whose that is.
"""

import re
from typing import NamedTuple

from backstop_agent.readings import logged_fault
from backstop_core.faults import WHOLE_NODE, Fault
from backstop_core.ratings import Rating

MEMORY, FILE_SYSTEM = "HostMemoryError", "HostFileSystem"


class Disks(NamedTuple):
    own: frozenset[str] | None = None
    """The block devices and drives below the file systems that Kubernetes needs. None if that is not known."""
    attached: frozenset[str] = frozenset()
    """The NVMe controllers that stand for volumes which a cloud attaches."""


class Rule(NamedTuple):
    pattern: str
    """If it has a group, that names a disk."""
    rating: Rating
    reason: str
    meaning: str
    of_any_drive: bool = False
    """The rating holds for every drive in the machine, and not only for those that Kubernetes needs."""


_RECORD = r"(?:\[Hardware Error\]:)? *event severity: "
RULES = (
    Rule(r"EDAC MC[0-9]+: [0-9]+ UE .*\bon ", "fence", MEMORY, "The host's memory has an uncorrected error"),
    Rule(r"mce: Uncorrected hardware memory error", "fence", MEMORY, "The host's memory has an uncorrected error"),
    Rule(
        r"(?:Memory failure|MCE):? (?:0x\w+: )?(?:Sending SIGBUS to|Killing) .* due to hardware memory corruption",
        "fence",
        MEMORY,
        "An uncorrected error in the host's memory has killed a process",
    ),
    Rule(r"Memory failure: 0x", "degraded", MEMORY, "The kernel has taken a page of the host's memory out of use"),
    Rule(rf"\{{[0-9]+\}}{_RECORD}fatal", "fence", "HostHardwareError", "The firmware reports a fatal hardware error"),
    Rule(
        rf"(?:\{{[0-9]+\}})?{_RECORD}(?:fatal|recoverable)"
        r"|mce: \[Hardware Error\]: CPU [0-9]+: Machine Check Exception",
        "degraded",
        "HostHardwareError",
        "The firmware or the CPU reports an uncorrected hardware error, which may be from the last boot",
    ),
    Rule(
        r"EDAC MC[0-9]+: [0-9]+ CE |mce: \[Hardware Error\]: Machine check events logged",
        "info",
        "HostCorrectedError",
        "The host has logged a hardware error that needs no action by itself",
    ),
    Rule(
        r"nvme (nvme[0-9]+): (?:Disabling device after reset failure|Removing after probe failure)",
        "fence",
        "DriveDead",
        "The kernel has given up on the drive {}",
        of_any_drive=True,
    ),
    Rule(
        r"md/raid[0-9]*:(\w+): (?:Disk failure on .* failing array|Cannot continue operation)",
        "fence",
        "DriveDead",
        "The array {} has failed",
        of_any_drive=True,
    ),
    Rule(r"block (nvme\w+): no available path - failing I/O", "fence", "DriveDead", "No path to the drive {} is left"),
    Rule(
        r"(?:md/raid[0-9]*:|nvme )(\w+): (?:Disk failure on|controller is down|Device not ready; aborting"
        r"|I/O .* timeout, (?:reset|disable) controller)",
        "degraded",
        "DriveErrors",
        "The drive or array {} is in trouble",
        of_any_drive=True,
    ),
    Rule(
        r"(?:(?:\w+: )?(?:critical \w+|I/O|device offline) error, dev|Buffer I/O error on dev(?:ice)?) ([\w-]+)",
        "degraded",
        "DriveErrors",
        "Reads or writes on {} have failed",
    ),
    Rule(
        r"(?:EXT[34]-fs|XFS|BTRFS \w+) \((?:device )?([\w-]+)[^)]*\): (?:Remounting filesystem read-only"
        r"|.*[Ss]hutting down filesystem|Filesystem has been shut down|forced readonly)",
        "failed",
        FILE_SYSTEM,
        "The file system on {} takes no more writes",
    ),
)
"""The first that matches counts."""
_COMPILED = [(re.compile(rule.pattern), rule) for rule in RULES]
ANY = re.compile("|".join(rule.pattern for rule in RULES))
_NEVER_A_DRIVE = re.compile(r"(?:loop|rbd|nbd|drbd|sr|fd|zram)[0-9]")


def meaning(message: str, disks: Disks) -> Fault | None:
    if not ANY.match(message := message.lstrip()):
        return None
    match, rule = next((match, rule) for pattern, rule in _COMPILED if (match := pattern.match(message)))
    disk = match[1] if match.re.groups else ""
    rating, reason, words = rule.rating, rule.reason, rule.meaning.format(disk)
    if disk and not _is_the_hosts(disk, rule, disks):
        is_known = disks.own is not None or _NEVER_A_DRIVE.match(disk)
        rating, reason = "info" if is_known else "degraded", "VolumeTrouble"
        words += ". The host does not need it" if is_known else ". It may be a tenant's volume"
    return fault(rating, reason, words)


def fault(rating: Rating, reason: str, words: str) -> Fault:
    severity = "degraded" if rating == "fence" else rating
    return logged_fault(WHOLE_NODE, "host", severity, reason, words, closes_node=rating == "fence")


def _is_the_hosts(disk: str, rule: Rule, disks: Disks) -> bool:
    return disk in (disks.own or ()) or (rule.of_any_drive and disk not in disks.attached)
