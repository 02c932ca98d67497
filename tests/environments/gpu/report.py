"""`make test-gpu`: reads this machine's GPUs as the agent does, and compares each reading with nvidia-smi's.

It also says what each GPU is doing and what the probes cost, and records NVML's answers. It changes nothing. Neither
the report nor the recording names a serial or UUID, so both can be attached to an issue.
"""

import argparse
import asyncio
import itertools
import json
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from backstop_agent.nvidia import activity, gpus
from backstop_agent.nvidia.nvml import Prober
from backstop_agent.readings import pci_device
from backstop_core.settings import Settings
from bench.common import cpu_seconds, memory_mib
from tests.environments.gpu import recording

SECONDS = 12
"""For each of its four questions to the driver."""
WORDS = {"No": 0, "Yes": 1, "Disabled": 0, "Enabled": 1, "None": 0, "Not Active": 0, "Active": 1, "Completed": 3}
SLOWDOWNS = {
    "hw_slowdown": 0x8,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
PRIVATE = ("uuid", "serial")
CHANGING = ("utilization", "pcie_generation", "pcie_replays")
"""They may differ from one moment to the next, which is no failure."""


def ours(gpu):
    plain = ("device", "uuid", "serial", "model", "minor", "persistent", "mig_enabled", "ecc_uncorrected")
    plain += ("sram_exceeded", "retire_pending", "retired_pages", "nvlinks", "pcie_width", *CHANGING[1:])
    reasons = gpu.clock_reasons
    return {name: getattr(gpu, name) for name in plain} | {
        "mig_devices": len(gpu.mig),
        "utilization": gpu.load and gpu.load.kernels,
        "remap": gpu.remap,
        "asks_for_recovery": gpu.recovery_action and 1,
        "fabric_completed": gpu.fabric and int(gpu.fabric[0] == 3),
        "slowdown": reasons and reasons & sum(SLOWDOWNS.values()),
    }


def theirs(gpu, nvlinks):
    """From one `gpu` element of `nvidia-smi -q -x`. None stands for what it does not report."""

    def text(path):
        found = (gpu.findtext(path) or "").strip()
        return None if found in ("", "N/A") or found.startswith("[") else found

    def number(path):
        found = text(path)
        digits = re.match(r"\d+", found or "")
        return int(digits[0]) if digits else found and WORDS.get(found, 1)

    def total(paths):
        found = [count for count in map(number, paths) if count is not None]
        return sum(found) if found else None

    volatile = (f"ecc_errors/volatile/{part.tag}" for part in gpu.iterfind("ecc_errors/volatile/*"))
    remap = tuple(number(f"remapped_rows/remapped_row_{part}") for part in ("corr", "unc", "pending", "failure"))
    reasons = {part.tag.partition("_reason_")[2]: part.text for part in gpu.iter() if "_reason_" in part.tag}
    return {
        "device": pci_device(gpu.get("id", "")),
        "uuid": text("uuid"),
        "serial": text("serial"),
        "model": text("product_name"),
        "minor": number("minor_number"),
        "persistent": number("persistence_mode"),
        "mig_enabled": number("mig_mode/current_mig"),
        "mig_devices": len(gpu.findall("mig_devices/mig_device")),
        "ecc_uncorrected": total(
            [*(p for p in volatile if "uncorrectable" in p), "ecc_errors/volatile/double_bit/total"]
        ),
        "sram_exceeded": number("ecc_errors/aggregate/sram_threshold_exceeded"),
        "retire_pending": number("retired_pages/pending_retirement"),
        "retired_pages": total(
            f"retired_pages/{kind}_bit_retirement/retired_count" for kind in ("multiple_single", "double")
        ),
        "remap": None if None in remap else remap,
        "asks_for_recovery": number("gpu_recovery_action"),
        "fabric_completed": text("fabric/state") and int(number("fabric/state") == 3),
        "slowdown": sum(bit for name, bit in SLOWDOWNS.items() if reasons.get(name) == "Active") if reasons else None,
        "nvlinks": nvlinks.get(text("uuid")),
        "pcie_width": number("pci/pci_gpu_link_info/link_widths/current_link_width"),
        "pcie_generation": number("pci/pci_gpu_link_info/pcie_gen/current_link_gen"),
        "pcie_replays": number("pci/replay_counter"),
        "utilization": number("utilization/gpu_util"),
    }


def links_up(status):
    """By UUID, from `nvidia-smi nvlink --status`."""
    parts = re.split(r"\(UUID: (\S+)\)", status)[1:]
    return {
        uuid: len(re.findall(r"Link \d+: [\d.]+ GB/s", text)) or None
        for uuid, text in zip(parts[::2], parts[1::2], strict=True)
    }


def compare(probe, xml, nvlink_status):
    """The report's lines, and how many readings differ."""
    listed = [theirs(gpu, links_up(nvlink_status)) for gpu in ElementTree.fromstring(xml).iterfind("gpu")]
    by_device, lines, wrong = {found["device"]: found for found in listed}, [], 0
    if len(listed) != len(probe.gpus):
        lines, wrong = [f"DIFFERS: NVML has {len(probe.gpus)} GPUs, and nvidia-smi {len(listed)}"], 1
    for gpu in probe.gpus:
        lines += ["", f"GPU {gpu.index}", "", "| Reading | NVML | nvidia-smi | |", "|---|---|---|---|"]
        for name, value in ours(gpu).items():
            other = by_device.get(gpu.device, {}).get(name)
            differs = value != other and name not in CHANGING and (other is not None or name == "device")
            verdict = "DIFFERS" if differs else "same" if value == other else "not compared"
            shown = ["hidden" if name in PRIVATE and found else found for found in (value, other)]
            lines.append(f"| {name} | {shown[0]} | {shown[1]} | {verdict} |")
            wrong += differs
        if gpu.error or gpu.unmeasured:
            lines, wrong = [*lines, "", f"DIFFERS: NVML's errors: {gpu.error or gpu.unmeasured}"], wrong + 1
    return lines, wrong


class Watched(NamedTuple):
    probes: list
    moments: list
    """What NVML answered at each probe."""
    seconds: float
    cpu_seconds: float
    """Both are for one probe."""
    mib: float


async def watch(polls, pause):
    """The first probe is left out of the cost, since it includes the start of its process."""
    prober, probes, moments, took = Prober(()), [], [], 0
    try:
        if not (first := await prober.probe(SECONDS)).gpus:
            return Watched([(0, first)], [], 0, 0, 0)
        pid = prober.pid
        before = cpu_seconds(pid)
        for _ in range(polls):
            started = time.monotonic()
            probes.append((started, await prober.probe(SECONDS)))
            took += time.monotonic() - started
            moments.append(recording.record())
            await asyncio.sleep(pause)
        return Watched(probes, moments, took / polls, (cpu_seconds(pid) - before) / polls, memory_mib(pid, "VmHWM"))
    finally:
        await prober.stop()


def doings(probes):
    """A line for each GPU: what the agent would make of it between each two probes."""
    samples = [activity.samples_of(probe.gpus, at, None) for at, probe in probes]
    for gpu in probes[-1][1].gpus:
        its = [found[gpu.device] for found in samples if gpu.device in found]
        words = [activity.doing(*pair) for pair in itertools.pairwise(its)]
        yield f"GPU {gpu.index}: {', '.join(words) or 'its work cannot be measured'}. Its last load: {gpu.load}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--polls", type=int, default=6)
    parser.add_argument("--pause", type=float, default=Settings().detection.poll_interval)
    options = parser.parse_args()
    watched = asyncio.run(watch(options.polls, options.pause))
    probe, took = watched.probes[-1][1], watched.seconds
    if not probe.gpus:
        cause = (
            f"it hung on {probe.hung_on}"
            if probe.hung_on
            else f"error {probe.error}"
            if probe.error
            else "it lists none"
        )
        return f"No NVIDIA GPU answers through NVML on this machine ({cause}). This test needs one."
    if not shutil.which("nvidia-smi"):
        return "nvidia-smi is not on PATH, so there is nothing to compare with."
    said = [
        subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True, timeout=SECONDS, check=False).stdout
        for flags in (("-q", "-x"), ("nvlink", "--status"))
    ]
    lines, wrong = compare(probe, *said)
    poll, _, _ = gpus.judge(probe, gpus.Known((), 0, (), {}), gpus.Memory(0), 1e9, Settings().detection)
    print(f"Driver {probe.driver}, Linux {platform.release()}, {platform.machine()}. One probe took {took:.3f} s.")
    share = 100 * watched.cpu_seconds / Settings().detection.poll_interval
    print(f"The NVML process takes {share:.2f}% of a core at the default interval, and {watched.mib:.0f} MiB.")
    print("\n".join([*lines, "", *doings(watched.probes)]))
    options.recording.parent.mkdir(parents=True, exist_ok=True)
    options.recording.write_text(json.dumps(watched.moments, indent=1))
    print(f"NVML's answers are recorded in {options.recording}.")
    print(f"\nThe agent would find: {'; '.join(f.fault.message for f in poll.findings) or poll.error or 'no fault'}")
    return f"{wrong} readings differ." if wrong else print("No reading differs.")


if __name__ == "__main__":
    sys.exit(main())
