"""The child process that calls NVML, which can hang for ever. It speaks lines of JSON.

In: {"listen": bool} asks for a probe, and says whether to report Xid events afterwards.
Out: {"probe": ...} when it is done, {"xid": n, "device": ...} for an event.
Its first argument is a second pipe, on which it names each GPU before asking it.
It imports little, to stay small.
"""

import contextlib
import ctypes
import json
import os
import select
import sys
from collections.abc import Callable
from typing import Any

import pynvml as nv

LIBRARY = "libnvidia-ml.so.1"
LIBRARY_FOLDERS = (
    *("", "usr/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "lib64", "usr/lib"),
    # Debian, Bottlerocket and Talos.
    *("usr/lib/x86_64-linux-gnu/nvidia/current", "usr/lib/aarch64-linux-gnu/nvidia/current"),
    *("usr/lib/nvidia/tesla", "usr/local/glibc/usr/lib"),
)
# Invalid argument, not supported, no permission, not found, no such function, wrong version, deprecated.
UNAVAILABLE = {2, 3, 4, 6, 13, 25, 26}
TIMEOUT = 10
OF_THE_GPU = {15, 16}
"""Lost, and reset required. Any other error may concern only the one query."""
RECOVERY_ACTION_FIELD, NVLINK_STATE_FIELD = 230, 165
LINK_COUNTER_FIELDS = {"recoveries": 215, "receive errors": 208}
ALL_LINKS = 0xFFFFFFFF
LOAD_FIELDS = [(185, 0), (189, 0), (197, 0), (198, 0), *((id_, ALL_LINKS) for id_ in (138, 139, 202, 204))]
"""Average power and its default limit, PCIe bytes each way, and NVLink's data each way by the old and the new field."""
FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
XID_EVENT = 0x8
RESCAN_EVERY = 12


def say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except nv.NVMLError as error:
        if error.value not in UNAVAILABLE:
            raise
        return None


def field(handle: Any, which: int | tuple[int, int]) -> int | None:
    # A field that fails does not raise, and its value reads as 0.
    values = optional(nv.nvmlDeviceGetFieldValues, handle, [which])
    if values is not None and values[0].nvmlReturn not in (0, *UNAVAILABLE):
        raise nv.NVMLError(values[0].nvmlReturn)
    return None if values is None else number(values[0])


def number(value: Any) -> int | None:
    if value.nvmlReturn or value.valueType >= len(FIELD_MEMBERS):
        return None
    return int(getattr(value.value, FIELD_MEMBERS[value.valueType]))


def filled(call: Callable[..., Any], handle: Any, structure: Any) -> Any:
    """Makes a call that fills a structure."""

    def fill() -> Any:
        call(handle, ctypes.byref(structure))
        return structure

    return optional(fill)


def address(handle: Any) -> str:
    pci = nv.nvmlDeviceGetPciInfo(handle)
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"


class Links:
    """Asking for absent NVLinks is a third of a probe, so it is mostly left out while all that are there are up."""

    def __init__(self) -> None:
        self._whole: dict[str, tuple[list[int], int]] = {}
        """Each GPU's links by its UUID, and for how many more probes that list is trusted."""
        self._most: dict[str, int] = {}

    def counters(self, uuid: str, handle: Any) -> dict[str, int]:
        """By names such as "recoveries on link 14". They rise slowly, so they are read only when `up` has rescanned."""
        links, trusted = self._whole.get(uuid, ([], 0))
        if not links or trusted != RESCAN_EVERY - 1:
            return {}
        asked = {f"{name} on link {link}": (id_, link) for name, id_ in LINK_COUNTER_FIELDS.items() for link in links}
        values = map(number, nv.nvmlDeviceGetFieldValues(handle, list(asked.values())))
        return {name: value for name, value in zip(asked, values, strict=True) if value is not None}

    def up(self, uuid: str, handle: Any) -> int | None:
        links, trusted = self._whole.pop(uuid, ([], 0))
        if not (trusted and all(link_is_up(handle, link) for link in links)):
            states = {link: link_is_up(handle, link) for link in range(nv.NVML_NVLINK_MAX_LINKS)}
            links, trusted = [link for link, state in states.items() if state], RESCAN_EVERY
            self._most[uuid] = max(len(links), self._most.get(uuid, 0))
            if False in states.values():
                return len(links)
            # If a link is missing, the next probe looks at all links again. A cached list would confirm a mere blip.
            if len(links) < self._most[uuid]:
                return len(links) or None
        self._whole[uuid] = links, trusted - 1
        return len(links) or None


def link_is_up(handle: Any, link: int) -> bool | None:
    state = optional(nv.nvmlDeviceGetNvLinkState, handle, link)
    # A link that sleeps to save power is up.
    return None if state is None else bool(state or field(handle, (NVLINK_STATE_FIELD, link)))


def mig_devices(handle: Any) -> list[str]:
    slots = range(optional(nv.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    parts = [optional(nv.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    return [uuid for part in parts if part and (uuid := optional(nv.nvmlDeviceGetUUID, part))]


def fabric(handle: Any) -> tuple[int, int, int] | None:
    """Version 2 of the structure is the one that R550 to R570 know. R535 has only the call with no health mask."""
    # The state is one byte in C; the three after it are padding.
    if found := filled(nv.nvmlDeviceGetGpuFabricInfoV, handle, nv.c_nvmlGpuFabricInfo_v2_t()):
        return found.state & 0xFF, found.status, found.healthMask
    found = filled(nv.nvmlDeviceGetGpuFabricInfo, handle, nv.c_nvmlGpuFabricInfo_t())
    return found and (found.state & 0xFF, found.status, 0)


def clock_reasons(handle: Any) -> Any:
    found = optional(nv.nvmlDeviceGetCurrentClocksEventReasons, handle)
    return optional(nv.nvmlDeviceGetCurrentClocksThrottleReasons, handle) if found is None else found


def sram_exceeded(handle: Any) -> Any:
    found = filled(nv.nvmlDeviceGetSramEccErrorStatus, handle, nv.c_nvmlEccSramErrorStatus_v1_t())
    return found and found.bThresholdExceeded


def load(handle: Any) -> dict[str, Any]:
    rates, values = nv.nvmlDeviceGetUtilizationRates(handle), optional(nv.nvmlDeviceGetFieldValues, handle, LOAD_FIELDS)
    power, limit, sent, received, *nvlink = map(number, values) if values else [None] * len(LOAD_FIELDS)
    # The newer field may count the link's own upkeep too, so it serves only where the older is missing.
    counts = [count for count in (nvlink[:2] if nvlink[0] is not None else nvlink[2:]) if count is not None]
    power = optional(nv.nvmlDeviceGetPowerUsage, handle) if power is None else power
    return {
        "kernels": rates.gpu,
        "memory": rates.memory,
        "watts": None if power is None else power / 1000,
        "max_watts": None if limit is None else limit / 1000,
        "nvlink": sum(counts) if counts else None,
        "pcie": None if sent is None or received is None else (sent, received),
    }


QUERIES: dict[str, Callable[[Any], Any]] = {
    "minor": nv.nvmlDeviceGetMinorNumber,
    "mig_enabled": lambda handle: bool(nv.nvmlDeviceGetMigMode(handle)[0]),
    "recovery_action": lambda handle: field(handle, RECOVERY_ACTION_FIELD),
    "ecc_uncorrected": lambda handle: nv.nvmlDeviceGetTotalEccErrors(handle, 1, 0),
    "sram_exceeded": sram_exceeded,
    "remap": nv.nvmlDeviceGetRemappedRows,
    "retire_pending": nv.nvmlDeviceGetRetiredPagesPendingStatus,
    "retired_pages": lambda handle: sum(len(optional(nv.nvmlDeviceGetRetiredPages, handle, c) or ()) for c in (0, 1)),
    "fabric": fabric,
    "clock_reasons": clock_reasons,
    "load": load,
    "pcie_width": nv.nvmlDeviceGetCurrPcieLinkWidth,
    "pcie_generation": nv.nvmlDeviceGetCurrPcieLinkGeneration,
    "pcie_replays": nv.nvmlDeviceGetPcieReplayCounter,
    "persistent": lambda handle: bool(nv.nvmlDeviceGetPersistenceMode(handle)),
}
_identities: dict[str, dict[str, Any]] = {}
"""What never changes about each GPU, by UUID. It is asked only once."""


def measure(handle: Any, queries: dict[str, Callable[[Any], Any]] = QUERIES) -> dict[str, Any]:
    """Leaves out what is not supported. A query that fails is named in `unmeasured`, and costs no other."""
    found: dict[str, Any] = {}
    for name, query in queries.items():
        try:
            found[name] = query(handle)
        except nv.NVMLError as error:
            if error.value in OF_THE_GPU:
                raise
            if error.value not in UNAVAILABLE:
                found.setdefault("unmeasured", {})[name] = error.value
    return found


def identity(uuid: str, handle: Any) -> dict[str, Any]:
    if uuid not in _identities:
        names = {"serial": nv.nvmlDeviceGetSerial, "model": nv.nvmlDeviceGetName}
        found = measure(handle, names | {"pcie_max_width": nv.nvmlDeviceGetMaxPcieLinkWidth})
        if found.pop("unmeasured", None):
            return found
        _identities[uuid] = found
    return _identities[uuid]


def read_gpu(index: int, links: Links, asking: Callable[[str], object]) -> dict[str, Any]:
    reading: dict[str, Any] = {"index": index}
    asking("node")
    try:
        handle = nv.nvmlDeviceGetHandleByIndex(index)
        reading["device"] = address(handle)
        asking(reading["device"])
        uuid = reading["uuid"] = nv.nvmlDeviceGetUUID(handle)
        of_links = {"nvlinks": lambda it: links.up(uuid, it), "link_counters": lambda it: links.counters(uuid, it)}
        found = measure(handle, {**QUERIES, **of_links})
        parts = measure(handle, {"mig": mig_devices}) if found.get("mig_enabled") else {}
        failed = found.get("unmeasured", {}) | parts.get("unmeasured", {})
        reading |= found | parts | identity(uuid, handle) | {"unmeasured": failed}
    except nv.NVMLError as error:
        reading["error"] = error.value
    return reading


def probe(links: Links, asking: Callable[[str], object]) -> dict[str, Any]:
    """NVML is shut down afterwards: an open session blocks GPU resets and driver upgrades."""
    try:
        nv.nvmlInit()
        try:
            gpus = [read_gpu(index, links, asking) for index in range(nv.nvmlDeviceGetCount())]
            return {"gpus": gpus, "driver": measure(None, {"it": lambda _: nv.nvmlSystemGetDriverVersion()}).get("it")}
        finally:
            asking("node")
            nv.nvmlShutdown()
    except nv.NVMLError as error:
        return {"error": error.value}


class Listener:
    """Xid events, for when the kernel log cannot be read. This does keep NVML open."""

    def __init__(self) -> None:
        self._events: Any = None
        self._devices: dict[int | None, str] = {}

    def open(self) -> None:
        if self._events is not None:
            return
        with contextlib.suppress(nv.NVMLError), contextlib.ExitStack() as undo:
            nv.nvmlInit()
            undo.callback(nv.nvmlShutdown)
            count, self._events = nv.nvmlDeviceGetCount(), nv.nvmlEventSetCreate()
            undo.pop_all()
            for index in range(count):
                with contextlib.suppress(nv.NVMLError):
                    handle = nv.nvmlDeviceGetHandleByIndex(index)
                    # Noted now, since a GPU that has fallen off the bus cannot say where it was.
                    self._devices[ctypes.cast(handle, ctypes.c_void_p).value] = address(handle)
                    nv.nvmlDeviceRegisterEvents(handle, XID_EVENT, self._events)

    def close(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            with contextlib.suppress(nv.NVMLError):
                nv.nvmlEventSetFree(events)
            with contextlib.suppress(nv.NVMLError):
                nv.nvmlShutdown()

    def report_until_asked(self) -> None:
        while self._events is not None and not select.select([sys.stdin], [], [], 0)[0]:
            try:
                event = nv.nvmlEventSetWait(self._events, 100)
            except nv.NVMLError as error:
                if error.value != TIMEOUT:
                    self.close()
                continue
            device = self._devices.get(ctypes.cast(event.device, ctypes.c_void_p).value, "node")
            say(xid=event.eventData, device=device)


def preload(roots: list[str]) -> None:
    """pynvml asks for the library by name, and gets the one already loaded under that name."""
    for path in (os.path.join(root, folder, LIBRARY) for root in roots for folder in LIBRARY_FOLDERS):
        with contextlib.suppress(OSError):
            ctypes.CDLL(path)
            return


def main() -> None:
    def asking(device: str) -> None:
        os.write(int(sys.argv[1]), f"{device}\n".encode())

    preload(sys.argv[2:])
    listener, links = Listener(), Links()
    for line in sys.stdin:
        if json.loads(line)["listen"]:
            listener.open()
        else:
            listener.close()
        say(probe=probe(links, asking))
        listener.report_until_asked()


if __name__ == "__main__":
    main()
