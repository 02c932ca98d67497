"""Seeded lives of a node. `python -m tests.simulation.lives COUNT` plays many.

What NVML and sysfs show in each state is read once through the real adapters, and then replayed on a fake clock.
The oracle is the life itself: it knows whether it has broken anything. Every fault is granted at once.
"""

import asyncio
import dataclasses
import functools
import multiprocessing
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from backstop_agent import sysfs
from backstop_agent.nvidia.nvml import Prober
from backstop_agent.readings import Probe
from backstop_sandbox import tools
from backstop_sandbox.hardware import Hardware, write
from tests.support.agent import cards, noise
from tests.support.agent.rig import Rig

GPU, NIC = Hardware.gpu_address(1), Hardware.nic_address(0)
GPU_STATES = {
    "well": {},
    "training": {"fabric": "2 0 0", "nvlink.0": 0, "nvlink.1": 0},
    "a query fails": {"ecc": "!999", "field.230": "!10"},
    "lost": {"error": "!15"},
    "bad memory": {"ecc": "0 0 1 1", "remap": "0 1 1 0", "field.230": 1},
    "firmware hung": {"field.230": 1},
    "a link down": {"nvlink.2": 0},
    "no spare row": {"remap": "0 9 0 1"},
}
NO_DRIVER = {"not loaded": 9, "no library": 12, "mismatch": 18}


class Break(NamedTuple):
    lines: tuple[str, ...] = ()
    gpu: str = "well"
    link_down: bool = False
    mends_from: int = 0
    """The oldest driver on which the repair shows without a reboot."""


NEVER = 1000
BREAKS = [
    Break((f"NVRM: Xid (PCI:{GPU}): 79, GPU has fallen off the bus.",), "lost"),
    Break(gpu="lost"),
    Break((f"NVRM: Xid (PCI:{GPU}): 48, An uncorrectable double bit error",), "bad memory"),
    Break((f"NVRM: Xid (PCI:{GPU}): 119, Timeout waiting for RPC from GSP!",), "firmware hung", mends_from=570),
    Break(gpu="a link down"),
    Break(gpu="no spare row"),
    Break(link_down=True),
    Break((f"mlx5_core {NIC}.0: health recovery failed",), link_down=True, mends_from=NEVER),
    Break(
        ("NVRM: GPU1 nvGpuOpsReportFatalError: fatal error 0x60, requiring os reboot to recover.",), mends_from=NEVER
    ),
    Break(("pcieport 0000:29:02.0: DPC: containment event", f"nvidia {GPU}.0: AER: can't recover"), mends_from=NEVER),
]


async def record(folder):
    """By driver and state: the probe."""
    probes, hardware = {}, Hardware(folder, "life", gpus=2)
    with mock.patch.dict(os.environ, SIMULATED_NVML=str(hardware.nvml)):
        for driver in tools.DRIVERS:
            prober = Prober([await tools.build_nvml(driver)])
            for state in (*GPU_STATES, *NO_DRIVER):
                hardware.mend()
                hardware.set_gpu(1, GPU_STATES.get(state, {}))
                write(hardware.nvml / "init", f"!{NO_DRIVER[state]}" if state in NO_DRIVER else 0)
                probes[driver, state] = await prober.probe(60)
            await prober.stop()
    hardware.close()
    return probes


@functools.cache
def network(link_down, roce, eni, azure):
    with tempfile.TemporaryDirectory() as folder:
        hardware = Hardware(Path(folder), "life", gpus=0, nics=1)
        hardware.close()
        cards.roce(hardware)
        if link_down:
            hardware.fail_nic(0)
        if roce != "up":
            hardware.set_port("mlx5_8", cards.ROCE_DOWN)
            cards.ethernet(hardware, "net-mlx5_8", **(cards.SWITCHED_OFF if roce == "off" else {"operstate": "down"}))
        for plug in [cards.eni] * eni + [cards.azure_function] * azure:
            plug(hardware)
        return sysfs.ports(hardware.sysfs, ()), sysfs.on_bus(hardware.sysfs)


class Life:
    def __init__(self, seed, probes):
        self.random, self.probes, self.rig = random.Random(seed), probes, Rig()
        self.seed, self.driver, self.story = seed, tools.DRIVERS[seed % len(tools.DRIVERS)], []
        self.broken, self.roce, self.drops, self.eni, self.azure = Break(), "up", 0, False, False
        self.must_be_fenced = False
        """None while either is right."""
        self.poll()

    def poll(self, times=1, gpu=None, links_down=False):
        rig, state = self.rig, gpu or self.broken.gpu
        readings, on_bus = network(self.broken.link_down or links_down, self.roce, self.eni, self.azure)
        drops = {"carrier_down_count": self.drops}
        readings = [dataclasses.replace(port, counters=drops) if port.name == "mlx5_8" else port for port in readings]
        for _ in range(times):
            rig.judge(Probe(hung_on=GPU) if state == "slow" else self.probes[self.driver, state])
            rig.judge_ports(readings, on_bus)
            rig.grant()
            assert self.must_be_fenced in (None, bool(rig.fence)), (self.seed, self.driver, self.story, rig.faults)

    def load_driver(self, links_down=False):
        self.poll(self.random.randrange(1, 5), self.random.choice(list(NO_DRIVER)), links_down)
        self.rig.now += self.random.randrange(150)
        self.poll(self.random.randrange(5), "training", links_down)

    def reboot(self):
        self.rig.restart(reboot=True)
        self.roce, self.drops, self.eni = "up", 0, False
        self.load_driver(links_down=True)

    def upgrade_driver(self):
        self.driver = self.random.choice([driver for driver in tools.DRIVERS if driver >= self.driver])
        self.load_driver()

    def hot_plug(self):
        self.eni, self.azure = self.random.random() < 0.5, self.random.random() < 0.5

    def switch_port(self):
        if self.roce == "up":
            self.roce, self.drops = "off", self.drops + 1
        else:
            self.roce = "training"
            self.poll(self.random.randrange(3))
            self.roce = "up"

    def application_xid(self):
        number = self.random.choice((8, 11, 13, 31, 43, 45, 68, 109, 127))
        self.rig.log(f"NVRM: Xid (PCI:{GPU}): {number}, pid=7, name=Fatal, Ch 00000008")

    def noisy_host(self):
        self.rig.log(*self.random.choice(noise.NOISY_HOST + noise.TENANTS))

    def step_clock(self):
        self.rig.clock_error = self.random.uniform(-86400, 86400)

    def slow_nvml(self):
        self.poll(self.random.randrange(1, 3), "slow")

    def fail_a_query(self):
        self.poll(4, "a query fails")

    def restart_agent(self):
        self.rig.restart()

    def live(self, events, untouched=False):
        """`untouched`: nothing happens that could be a repair."""
        ordinary = [self.hot_plug, self.switch_port, self.application_xid, self.step_clock, self.slow_nvml]
        ordinary += [self.restart_agent, self.noisy_host, self.noisy_host] + [
            self.reboot,
            self.upgrade_driver,
            self.fail_a_query,
        ] * (not untouched)
        for _ in range(events):
            event = self.random.choice(ordinary)
            self.story.append(event.__name__)
            event()
            self.poll(self.random.choice((1, 3)))
            self.rig.now += self.random.choice((0, 0, 200, 4000))

    def break_and_repair(self):
        # Links that are down soon after a boot or a driver's start are given time.
        self.rig.now += self.rig.settings.detection.boot_grace
        self.poll()
        self.broken, self.must_be_fenced = self.random.choice(BREAKS), None
        self.story.append(self.broken)
        self.rig.log(*self.broken.lines)
        self.poll(3)
        self.must_be_fenced = True
        self.live(3, untouched=True)
        reboots = self.driver < self.broken.mends_from or self.random.random() < 0.5
        self.story.append("repair by a reboot" if reboots else "repair")
        self.broken, self.must_be_fenced = Break(), None
        if reboots:
            self.reboot()
        self.poll()
        self.live(1, untouched=True)
        self.rig.now += self.rig.settings.detection.clear_after
        self.poll()
        self.must_be_fenced = False


def play(probes, seed):
    """One healthy life, and then the same life with a hard fault in it."""
    Life(seed, probes).live(10)
    life = Life(seed, probes)
    life.live(before := seed % 7)
    life.break_and_repair()
    life.live(7 - before)
    return life.story


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.Pool() as pool:
        recorded, count = asyncio.run(record(Path(scratch))), int(sys.argv[1])
        played = sum(1 for _ in pool.imap_unordered(functools.partial(play, recorded), range(count), 100))
    print(f"{played} healthy lives had no fence. With a hard fault, all {played} were fenced and returned.")
