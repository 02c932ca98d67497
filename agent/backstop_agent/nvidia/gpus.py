"""Judges one NVML probe against the remembered inventory."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from backstop_agent import counters, pcie
from backstop_agent.nvidia import xids
from backstop_agent.readings import GPU_LOST, Finding, GpuReading, PcieLink, Poll, Probe
from backstop_core.faults import WHOLE_NODE, Fault, Gpu, Severity
from backstop_core.settings import Detection
from backstop_core.text import duration, listed, printable

LOST, RESET_REQUIRED, UNKNOWN = 15, 16, 999
PLATFORM_ERRORS = {8: "too little power", 11: "an interrupt problem", 14: "a corrupted InfoROM"}
BLIND = {
    4: "no permission to use the GPUs",
    9: "the driver is not loaded",
    12: "libnvidia-ml.so.1 was not found",
    18: "the library and the kernel module differ; restart the agent's pod or reload the driver",
    UNKNOWN: "unknown error; the container may have lost access to the GPUs, so recreate the agent's pod",
}
SLOWDOWNS = {0x8: "hardware slowdown", 0x20: "software thermal", 0x40: "hardware thermal", 0x80: "power brake"}
REPLAYS_PER_LANE_MINUTE = {3: 0.48, 4: 0.96, 5: 1.92}
MAX_REMAPPED_ROWS = 512
MAX_RETIRED_PAGES = 63
FABRIC_COMPLETED = 3
FABRIC_TROUBLES = {0: "has reduced bandwidth", 2: "is recovering a route", 6: "is recovering from an access timeout"}
"""The keys are places in the health mask. Each trouble has two bits there, and 1 means yes."""
LINK_RISES, LINK_WINDOW = 3, 3600
"""A link is degraded once one of its counters has risen in this many separate minutes of that time.

One burst says nothing of the link, since a switch that restarts causes one on all of them.
"""
SIGNS_OF_HEALTH = frozenset({"recovery_action", "ecc_uncorrected", "sram_exceeded", "remap", "fabric", "nvlinks"})
"""While one of these queries fails, no fault of that GPU ends."""


@dataclass(frozen=True, slots=True)
class Memory:
    driver_since: float
    """When the machine booted or the driver last came back. Links train after either."""
    first_ecc: Mapping[str, int] = field(default_factory=dict)
    replays: Mapping[str, counters.Counter] = field(default_factory=dict)
    names_actions: bool = False
    """The driver has given a recovery action before, so its silence is no sign of health."""
    links: Mapping[str, Mapping[str, counters.Counter]] = field(default_factory=dict)
    """By device, and then by the counter's name."""


@dataclass(frozen=True, slots=True)
class Known:
    """What is known of this node's GPUs besides the probe."""

    inventory: tuple[Gpu, ...] = ()
    expected: int = 0
    contained: tuple[str, ...] = ()
    drivers: Mapping[str, str] = field(default_factory=dict)
    """The kernel driver of each NVIDIA GPU on the PCI bus."""
    former: tuple[Gpu, ...] = ()

    @property
    def passed_through(self) -> set[str]:
        """The GPUs that belong to a virtual machine, so that NVML cannot list them."""
        return {device for device, driver in self.drivers.items() if driver == "vfio-pci"}

    @property
    def remembered(self) -> set[str]:
        return {gpu.device for gpu in self.inventory} - self.passed_through


def judge(
    probe: Probe, known: Known, memory: Memory, now: float, settings: Detection
) -> tuple[Poll, tuple[Gpu, ...], Memory]:
    """The findings, the inventory to remember, and the memory for the next probe."""
    if blind := _blind(probe, settings):
        driver_gone = probe.error in (9, 12, 18)
        return blind, known.inventory, Memory(now) if driver_gone else memory
    well = {gpu.device: gpu for gpu in probe.gpus if gpu.device and not gpu.error}
    inventory = {gpu.device: gpu for gpu in known.inventory}
    memory = _remember(memory, well, now)
    findings = [*_failing_calls(probe, known), *_missing(probe, known)]
    # A lost GPU takes its peers' links with it, and their jobs may not use them.
    links_muted = bool(findings) or now < memory.driver_since + settings.boot_grace
    usual_links = max(statistics.multimode(gpu.nvlinks or 0 for gpu in well.values()), default=0)
    findings += _narrow(well, inventory)
    for device, gpu in well.items():
        baseline = inventory[device] = _baseline(device, gpu, inventory.get(device))
        findings += _memory_errors(device, gpu, memory.first_ecc.get(device, 0), device in known.contained)
        findings += _links(device, gpu, baseline, usual_links, links_muted)
        findings += _link_counters(device, memory.links[device], links_muted)
        findings += _speed(device, gpu, baseline, memory.replays.get(device), settings)
        for error in sorted(PLATFORM_ERRORS.keys() & gpu.unmeasured.values()):
            findings += _unanswering(device, error)
        if gpu.recovery_action:
            findings.append(Finding(xids.action_fault(device, gpu.recovery_action)))
    # A virtual machine may come back with the same GPUs at new addresses.
    kept = well.keys() if len(well) >= len(known.inventory) else inventory.keys()
    return _poll(probe, well, findings, memory), tuple(inventory[device] for device in sorted(kept)), memory


def _remember(memory: Memory, well: Mapping[str, GpuReading], now: float) -> Memory:
    ecc = {device: gpu.ecc_uncorrected for device, gpu in well.items() if gpu.ecc_uncorrected is not None}
    return Memory(
        memory.driver_since,
        {**memory.first_ecc, **{d: min(count, memory.first_ecc.get(d, count)) for d, count in ecc.items()}},
        {
            device: counters.advance(memory.replays.get(device), gpu.pcie_replays, now, 60)
            for device, gpu in well.items()
            if gpu.pcie_replays is not None
        },
        memory.names_actions or any(gpu.recovery_action is not None for gpu in well.values()),
        {device: _advanced(memory.links.get(device, {}), gpu.link_counters, now) for device, gpu in well.items()},
    )


def _advanced(
    before: Mapping[str, counters.Counter], read: Mapping[str, int], now: float
) -> Mapping[str, counters.Counter]:
    return {name: counters.advance(before.get(name), value, now, LINK_WINDOW) for name, value in read.items()} or before


def _poll(probe: Probe, well: Mapping[str, GpuReading], findings: list[Finding], memory: Memory) -> Poll:
    """A GPU has answered only if it gave every sign of health, and the node only if no GPU in `well` left one out."""
    measured = frozenset(device for device, gpu in well.items() if SIGNS_OF_HEALTH.isdisjoint(gpu.unmeasured))
    were_reset = frozenset(device for device in measured if _was_reset(well[device], memory.names_actions))
    answered = measured | {WHOLE_NODE} if len(measured) == len(well) else measured
    return Poll("nvml", tuple(findings), answered, were_reset, _unmeasured(probe), driver=probe.driver)


def _awaits_reset(gpu: GpuReading) -> bool:
    if gpu.recovery_action is not None:
        return bool(gpu.recovery_action)
    return bool(gpu.retire_pending or (gpu.remap and gpu.remap[2]))


def _was_reset(gpu: GpuReading, names_actions: bool) -> bool:
    """Drivers before R570 name no recovery action. There a reset shows only in what it clears."""
    return gpu.recovery_action == 0 if names_actions else not (_awaits_reset(gpu) or gpu.ecc_uncorrected)


def _unmeasured(probe: Probe) -> str:
    """Says what NVML could not measure. An error that gives a fault of its own is left out."""
    silent = [gpu for gpu in probe.gpus if gpu.error not in (0, LOST, RESET_REQUIRED, UNKNOWN)]
    words = [f"{gpu.device or f'GPU {gpu.index}'} (error {gpu.error})" for gpu in silent]
    words += [f"{gpu.device} ({name}: error {error})" for gpu in probe.gpus for name, error in gpu.unmeasured.items()]
    return f"NVML could not measure {listed(words)}" if words else ""


def _found(device: str, severity: Severity, reason: str, message: str) -> Fault:
    return Fault(device, "gpu", severity, reason, message, clears="passing")


def _soft(fault: Fault, muted: bool = False) -> Finding:
    return Finding(replace(fault, needs_grant=True), confirm=True, muted=muted)


def _blind(probe: Probe, settings: Detection) -> Poll | None:
    if probe.hung_on:
        limit = max(settings.probe_timeout, settings.start_timeout if probe.hung_on == WHOLE_NODE else 0)
        message = f"NVML did not answer within {duration(limit)}"
        return Poll("nvml", (_soft(_found(probe.hung_on, "failed", "NvmlHung", message)),), error=message)
    error = probe.error or (UNKNOWN if probe.gpus and all(gpu.error == UNKNOWN for gpu in probe.gpus) else 0)
    if not error:
        return None
    findings = _unanswering(WHOLE_NODE, error) if error in (LOST, RESET_REQUIRED) else ()
    return Poll("nvml", tuple(findings), error=f"NVML cannot be used: {BLIND.get(error, f'error {error}')}")


def _unanswering(device: str, error: int) -> Iterator[Finding]:
    if error == RESET_REQUIRED:
        yield Finding(xids.action_fault(device, 1))
    elif error in (LOST, UNKNOWN):
        message = "NVML reports the GPU as lost" if error == LOST else "The GPU fails NVML calls that others answer"
        yield Finding(_found(device, "failed", GPU_LOST, message), confirm=error == UNKNOWN)
    elif error in PLATFORM_ERRORS:
        message = f"NVML reports {PLATFORM_ERRORS[error]}"
        yield Finding(_found(device, "degraded", "PlatformError", message), confirm=True)


def _failing_calls(probe: Probe, known: Known) -> Iterator[Finding]:
    """GPUs that NVML lists but that do not answer. Indexes shift, so only addresses name them."""
    for gpu in probe.gpus:
        if gpu.device:
            yield from _unanswering(gpu.device, gpu.error)
    if nameless := [gpu.error for gpu in probe.gpus if not gpu.device]:
        errors = sorted(set(nameless))
        suspects = _unseen(probe, known, len(nameless)) if len(errors) == 1 else [WHOLE_NODE]
        for device, error in itertools.product(suspects, errors):
            yield from _unanswering(device, error)


def _unseen(probe: Probe, known: Known, count: int) -> list[str]:
    """The addresses of the `count` GPUs that could not give theirs, or the whole node if that cannot be told."""
    seen = {gpu.device for gpu in probe.gpus}
    if remembered := known.remembered - seen:
        return sorted(remembered)
    candidates = known.drivers.keys() or {gpu.device for gpu in known.former}
    unseen = sorted(candidates - known.passed_through - seen)
    return unseen if len(unseen) == count else [WHOLE_NODE]


def _missing(probe: Probe, known: Known) -> Iterator[Finding]:
    """GPUs that NVML does not list at all."""
    seen, remembered = {gpu.device for gpu in probe.gpus}, known.remembered
    if all(seen) and len(probe.gpus) < len(remembered):
        for device in sorted(remembered - seen):
            message = f"The GPU is gone: NVML lists {len(probe.gpus)} of {len(remembered)}"
            fault = _found(device, "failed", GPU_LOST, message)
            # With none in sight, the container's view is the likelier cause.
            yield Finding(fault, confirm=True) if probe.gpus else _soft(fault)
    elif len(probe.gpus) + len(known.passed_through) < known.expected:
        message = f"NVML lists {len(probe.gpus)} GPUs where {known.expected} are expected"
        yield _soft(_found(WHOLE_NODE, "failed", "GpuMissing", message))


def _baseline(device: str, gpu: GpuReading, before: Gpu | None) -> Gpu:
    same = before if before and before.uuid == gpu.uuid else Gpu(device, "")
    nvlinks, width = max(same.nvlinks, gpu.nvlinks or 0), max(same.pcie_width, gpu.pcie_width or 0)
    return replace(
        same,
        uuid=gpu.uuid or "",
        minor=same.minor if "minor" in gpu.unmeasured else gpu.minor,
        mig=gpu.mig if {"mig", "mig_enabled"}.isdisjoint(gpu.unmeasured) else same.mig,
        nvlinks=nvlinks,
        pcie_width=width,
        index=gpu.index,
        serial=printable(gpu.serial or same.serial, 40),
        model=printable(gpu.model or same.model, 60),
    )


def _memory_errors(device: str, gpu: GpuReading, first_ecc: int, contained: bool) -> Iterator[Finding]:
    if gpu.ecc_uncorrected:
        message = f"Uncorrectable ECC errors since the driver loaded: {gpu.ecc_uncorrected}"
        # Old errors on a GPU that the driver calls fit were contained before we looked.
        harmless = contained or (not _awaits_reset(gpu) and gpu.ecc_uncorrected == first_ecc)
        fault = _found(device, "degraded" if harmless else "failed", "UncorrectableEcc", message)
        shows_reset = gpu.recovery_action is None and not harmless
        yield Finding(fault if harmless else replace(fault, clears="repair"), confirm=True, shows_reset=shows_reset)
    _, uncorrected, pending, failed = gpu.remap or (0, 0, 0, 0)
    if failed:
        yield Finding(_found(device, "failed", "RemapFailed", "A memory row could not be remapped"))
    if pending or gpu.retire_pending:
        message = "A row remap or page retirement waits for the next reset"
        yield Finding(_found(device, "degraded", "RemapPending", message))
    if uncorrected >= MAX_REMAPPED_ROWS or (gpu.retired_pages or 0) >= MAX_RETIRED_PAGES:
        message = f"{uncorrected} rows remapped and {gpu.retired_pages or 0} pages retired"
        yield Finding(_found(device, "degraded", "MemoryWorn", message))
    if gpu.sram_exceeded:
        fault = _found(device, "degraded", "SramErrors", "SRAM errors passed the threshold for service")
        yield Finding(replace(fault, closes_node=True))


def _links(device: str, gpu: GpuReading, baseline: Gpu, usual: int, muted: bool) -> Iterator[Finding]:
    if gpu.nvlinks is not None and not gpu.mig_enabled and "mig_enabled" not in gpu.unmeasured:
        if gpu.nvlinks < baseline.nvlinks:
            message = f"{gpu.nvlinks} of {baseline.nvlinks} NVLinks are up"
            yield _soft(replace(_found(device, "failed", "NvLinkDown", message), fabric=True), muted)
        elif 0 < gpu.nvlinks < usual:
            message = f"{gpu.nvlinks} NVLinks are up where its siblings have {usual}"
            yield Finding(_found(device, "degraded", "NvLinksFew", message), confirm=True, muted=muted)
    state, status, mask = gpu.fabric or (0, 0, 0)
    if state and (state != FABRIC_COMPLETED or status):
        message = f"The GPU has not joined the NVLink fabric (state {state}, status {status})"
        yield _soft(replace(_found(device, "failed", "FabricDown", message), fabric=True), muted)
    elif state and (mask >> 4 & 0b11 == 1 or mask >> 8 & 0b1111 >= 2):
        message = f"The NVLink fabric has an unhealthy route or is wrongly configured (health mask {mask:#x})"
        yield _soft(replace(_found(device, "failed", "FabricDown", message), fabric=True), muted)
    elif state and (troubles := [words for place, words in FABRIC_TROUBLES.items() if mask >> place & 0b11 == 1]):
        message = f"The NVLink fabric {' and '.join(troubles)}"
        yield Finding(_found(device, "degraded", "FabricDegraded", message), confirm=True, muted=muted)


def _link_counters(device: str, found: Mapping[str, counters.Counter], muted: bool) -> Iterator[Finding]:
    if rising := [name for name, counter in found.items() if len(counter.rises) >= LINK_RISES]:
        fault = _found(device, "degraded", "NvLinkUnstable", f"NVLink counters keep rising: {listed(rising)}")
        yield Finding(replace(fault, clears="quiet"), muted=muted)


def _speed(
    device: str, gpu: GpuReading, baseline: Gpu, replays: counters.Counter | None, settings: Detection
) -> Iterator[Finding]:
    if causes := [name for bit, name in SLOWDOWNS.items() if (gpu.clock_reasons or 0) & bit]:
        fault = _found(device, "degraded", "Slowdown", f"Clocks are held down: {', '.join(causes)}")
        yield Finding(fault, confirm=True, lasts=settings.slowdown_for)
    if replays:
        per_lane = REPLAYS_PER_LANE_MINUTE[min(max(gpu.pcie_generation or 5, 3), 5)]
        if replays.rise > (limit := per_lane * (baseline.pcie_width or 16)):
            message = f"{replays.rise} PCIe replays in a minute; the limit is {limit:.0f}"
            yield Finding(_found(device, "degraded", "PcieReplays", message), confirm=True)


def _narrow(well: Mapping[str, GpuReading], inventory: Mapping[str, Gpu]) -> Iterator[Finding]:
    links = {d: PcieLink(g.model or "", g.pcie_width, g.pcie_max_width or 0) for d, g in well.items() if g.pcie_width}
    widest = {d: known.pcie_width for d, known in inventory.items() if d in well and known.uuid == well[d].uuid}
    for finding in narrow_links(links, widest):
        load = well[finding.fault.device].load
        # An idle link may narrow to save power.
        yield dataclasses.replace(finding, muted=not (load and load.kernels))


def narrow_links(links: Mapping[str, PcieLink], widest: Mapping[str, int] | None = None) -> Iterator[Finding]:
    """`widest` has the most lanes that each GPU was ever seen with."""
    for device, link in links.items():
        if link.width < (expected := max((widest or {}).get(device, 0), pcie.expected_width(link, links.values()))):
            message = f"The PCIe link runs x{link.width}, and should have at least {expected} lanes"
            yield Finding(_found(device, "degraded", "PcieNarrow", message), confirm=True)
