"""One simulated machine as files: NVML's answers, a sysfs tree, /proc and a kernel-log pipe."""

import collections
import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

RING_BYTES = 1 << 19
PLUGIN_IGNORES = {13, 31, 43, 45, 68, 109}
"""NVIDIA's device plugin withdraws a GPU on any other Xid."""
XID_TEXT = {
    13: "Graphics SM Warp Exception on (GPC 0, TPC 0, SM 0): Out Of Range Address",
    48: "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer",
    79: "GPU has fallen off the bus.",
    94: "Contained: SM (0x1). RST: No, D-RST: No",
    95: "Uncontained: FBHUB. RST: Yes, D-RST: No",
    119: "Timeout waiting for RPC from GSP! Expected function 76 (GSP_RM_CONTROL) (0x20801348 0x410).",
    145: "RLW_SRC_TRACK Nonfatal XC1 i0 Link 10 (0x04082907 0x00000008 0x00000000 0x00000000 0x00000000 0x00000000)",
    149: "NETIR_LINK_DOWN Fatal XC0 i0 Link 14 (0x021011c6 0x00000000 0x00000000 0x00000000 0x00000000 0x00000000)",
    154: "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
}
LOADS: dict[str, dict[str, object]] = {
    "idles": {"utilization": "0 0", "field.185.0": 70_000},
    "works": {"utilization": "99 45", "field.185.0": 620_000},
    "spins": {"utilization": "100 0", "field.185.0": 125_000},
}
"""An H100's use of kernels and memory, and its milliwatts."""
HOT = "0x40"
"""The clocks are held down by the hardware, for heat."""
HEALTHY_GPU = {
    "ecc": "0 0 0 0",
    "sram_exceeded": "0",
    "remap": "0 0 0 0",
    "clocks": "0x1",
    "fabric": "3 0 2",
    "field.230": "0",
    "mig_mode": "0",
    "field.189.0": "700000",
    "pcie_width": "16",
    "pcie_max_width": "16",
    "pcie_generation": "5",
    "pcie_replays": "0",
    "persistent": "1",
    "name": "Simulated H100",
    **{f"nvlink.{link}": "1" for link in range(4)},
}
ACTIVE_PORT = {
    "state": "4: ACTIVE",
    "phys_state": "5: LinkUp",
    "rate": "400 Gb/sec (4X NDR)",
    "link_layer": "InfiniBand",
    "counters/link_downed": "0",
    "counters/symbol_error": "0",
}


def write(file: Path, value: object) -> None:
    """Atomic, since another process may be reading."""
    file.parent.mkdir(parents=True, exist_ok=True)
    fresh = file.with_name(f".{file.name}")
    fresh.write_text(str(value))
    fresh.replace(file)


class Hardware:
    def __init__(self, folder: Path, name: str, gpus: int = 8, nics: int = 2) -> None:
        self.folder, self.nics = folder, nics
        self.nvml, self.sysfs, self.proc, self.kmsg = (folder / part for part in ("nvml", "sys", "proc", "kmsg"))
        self.uuids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{name}.{index}')}" for index in range(gpus)]
        self.withdrawn: set[str] = set()
        """The GPUs that the stand-in for the device plugin has marked for a fault of their own."""
        self.withdraws_all = False
        """NVIDIA's plugin marks every GPU if it cannot ask which one an Xid is about, as with one that is lost."""
        self.broken: dict[int, int] = {}
        """The last Xid of each GPU that has failed, by index."""
        self.stalled: set[str] = set()
        """The UIDs of the pods whose GPUs spin."""
        self._loads: dict[str, str] = {}
        self._pipe: int | None = None
        self.boot(uptime=86400)

    @staticmethod
    def gpu_address(index: int) -> str:
        return f"0000:{0x1A + 0x10 * index:02x}:00"

    @staticmethod
    def nic_address(index: int) -> str:
        return f"0000:{0x1C + 0x10 * index:02x}:00"

    def boot(self, uptime: float = 0) -> None:
        """Makes every part healthy and starts a new boot."""
        shutil.rmtree(self.nvml, ignore_errors=True)
        shutil.rmtree(self.sysfs, ignore_errors=True)
        self._ring: collections.deque[bytes] = collections.deque(maxlen=RING_BYTES // 512)
        self._sequence, self._booted = 0, time.time() - uptime
        self.boot_id = str(uuid.uuid4())
        write(self.proc / "sys/kernel/random/boot_id", f"{self.boot_id}\n")
        write(self.proc / "self/mountinfo", "30 1 259:2 / / rw - ext4 /dev/nvme0n1p2 rw\n")
        (drive := self.sysfs / "devices/nvme0/nvme0n1/nvme0n1p2").mkdir(parents=True)
        (self.sysfs / "dev/block").mkdir(parents=True)
        (self.sysfs / "dev/block/259:2").symlink_to(drive)
        write(self.nvml / "events", "")
        for index in range(self.nics):
            self.add_port(f"mlx5_{index}", f"{self.nic_address(index)}.0")
        self.mend()
        self.open_log()

    def mend(self) -> None:
        """Makes every part answer well again, with no reboot."""
        self.withdrawn.clear()
        self.withdraws_all = False
        self.broken.clear()
        self.stalled.clear()
        self.load_driver(True)
        self.enumerate(list(range(len(self.uuids))))
        for index in range(self.nics):
            self.set_port(f"mlx5_{index}", ACTIVE_PORT)

    def load_driver(self, is_loaded: bool) -> None:
        write(self.nvml / "init", 0 if is_loaded else "!9")

    def reset(self, index: int) -> None:
        """The device plugin goes on withholding the GPU until it restarts."""
        self.set_gpu(index, {**HEALTHY_GPU, "persistent": int(self.is_persistent(index))})
        self.broken.pop(index, None)

    def is_persistent(self, index: int) -> bool:
        return (self.nvml / str(index) / "persistent").read_text() == "1"

    @property
    def has_lost_gpu(self) -> bool:
        return 79 in self.broken.values()

    def enumerate(self, present: list[int]) -> None:
        """Shows only these GPUs. As in the driver, later indexes shift down."""
        for index, gpu in enumerate(present):
            identity = {"uuid": self.uuids[gpu], "pci": self.gpu_address(gpu), "minor": gpu, "serial": f"16500{gpu}"}
            load = LOADS[self._loads.get(self.uuids[gpu], "idles")]
            self.set_gpu(index, {**HEALTHY_GPU, **load, **identity, "error": None})
        write(self.nvml / "count", len(present))

    def run_pods(self, held: Mapping[str, Collection[str]]) -> None:
        """Each GPU works while a pod holds it. `held` has the UUIDs by each pod's UID."""
        loads = {id_: "spins" if uid in self.stalled else "works" for uid, ids in held.items() for id_ in ids}
        for index, id_ in enumerate(self.uuids):
            if loads.get(id_) != self._loads.get(id_):
                self.set_gpu(index, LOADS[loads.get(id_, "idles")])
        self._loads = loads

    def replay(self, recording: Mapping[str, Any]) -> None:
        """Answers as the GPUs did whose calls `make test-gpu` has recorded."""
        for index, answers in enumerate(recording["gpus"]):
            shutil.rmtree(self.nvml / str(index), ignore_errors=True)
            self.set_gpu(index, answers)
        write(self.nvml / "count", len(recording["gpus"]))

    def set_gpu(self, index: int, values: Mapping[str, object]) -> None:
        """nvml.c describes the values. None makes one unsupported."""
        for name, value in values.items():
            if value is None:
                (self.nvml / str(index) / name).unlink(missing_ok=True)
            else:
                write(self.nvml / str(index) / name, value)

    def pci_function(self, address: str) -> Path:
        folder = self.sysfs / "bus/pci/devices" / address
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def add_port(self, name: str, function: str) -> None:
        self.set_port(name, ACTIVE_PORT)
        (self.sysfs / "class/infiniband" / name / "device").symlink_to(self.pci_function(function))

    def set_port(self, name: str, values: dict[str, str]) -> None:
        for file, value in values.items():
            write(self.sysfs / "class/infiniband" / name / "ports/1" / file, f"{value}\n")

    def fail_nic(self, index: int) -> None:
        self.set_port(f"mlx5_{index}", {"state": "1: DOWN", "phys_state": "2: Polling"})

    def fail_gpu(self, index: int, xid: int) -> None:
        text = XID_TEXT.get(xid, "Simulated fault")
        self.log(f"NVRM: Xid (PCI:{self.gpu_address(index)}): {xid}, pid='<unknown>', name=<unknown>, {text}")
        if xid == 79:
            self.set_gpu(index, {"error": "!15"})
            self.withdraws_all = True
        self.raise_event(index, xid)
        if xid not in PLUGIN_IGNORES:
            self.broken[index] = xid

    def raise_event(self, index: int, xid: int) -> None:
        """Tells NVML's listeners of an Xid, and not the kernel log."""
        with (self.nvml / "events").open("a") as events:
            events.write(f"{index} {xid}\n")
        if xid not in PLUGIN_IGNORES:
            self.withdrawn.add(self.uuids[index])

    def log(self, text: str, priority: int = 4) -> None:
        self._sequence += 1
        microseconds = int((time.time() - self._booted) * 1e6)
        self._ring.append(f"{priority},{self._sequence},{microseconds},-;{text}\n".encode())
        self._send(self._ring[-1])

    def open_log(self) -> None:
        """Makes the pipe anew for the next reader, who gets the ring from its start as with /dev/kmsg."""
        self.close()
        write(self.proc / "uptime", f"{time.time() - self._booted:.2f} 0\n")
        self.kmsg.unlink(missing_ok=True)
        os.mkfifo(self.kmsg)
        self._pipe = os.open(self.kmsg, os.O_RDWR | os.O_NONBLOCK)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, RING_BYTES)
        for record in self._ring:
            self._send(record)

    def _send(self, record: bytes) -> None:
        # A full pipe loses records, as an overrun ring does.
        with contextlib.suppress(BlockingIOError):
            if self._pipe is not None:
                os.write(self._pipe, record)

    def close(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None
