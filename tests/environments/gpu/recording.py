"""What each NVML call answers on this machine, as the files that the simulated library reads. It only reads.

`Hardware.replay` plays a recording. UUIDs and serials are replaced by made-up ones.
"""

import pynvml as nv

from backstop_agent.nvidia import nvml_child as child


def _words(*numbers):
    return " ".join(str(int(number)) for number in numbers)


def _field(handle, id_, scope):
    [value] = nv.nvmlDeviceGetFieldValues(handle, [(id_, scope)])
    if value.nvmlReturn:
        raise nv.NVMLError(value.nvmlReturn)
    return child.number(value)


def _calls(handle):
    """By the name of each file, the call that gives its text."""
    links = range(nv.NVML_NVLINK_MAX_LINKS)
    of_links = (child.NVLINK_STATE_FIELD, *child.LINK_COUNTER_FIELDS.values())
    fields = [*child.LOAD_FIELDS, *((id_, link) for id_ in of_links for link in links)]
    plain = {
        "name": nv.nvmlDeviceGetName,
        "minor": nv.nvmlDeviceGetMinorNumber,
        "persistent": nv.nvmlDeviceGetPersistenceMode,
        "retire_pending": nv.nvmlDeviceGetRetiredPagesPendingStatus,
        "pcie_width": nv.nvmlDeviceGetCurrPcieLinkWidth,
        "pcie_max_width": nv.nvmlDeviceGetMaxPcieLinkWidth,
        "pcie_generation": nv.nvmlDeviceGetCurrPcieLinkGeneration,
        "pcie_replays": nv.nvmlDeviceGetPcieReplayCounter,
        "power": nv.nvmlDeviceGetPowerUsage,
        "mig_slots": nv.nvmlDeviceGetMaxMigDeviceCount,
        "pci": child.address,
        "clocks": child.clock_reasons,
        "sram_exceeded": child.sram_exceeded,
    }
    return {
        **{name: lambda call=call: call(handle) for name, call in plain.items()},
        "mig_mode": lambda: nv.nvmlDeviceGetMigMode(handle)[0],
        "utilization": lambda: _words((rates := nv.nvmlDeviceGetUtilizationRates(handle)).gpu, rates.memory),
        "ecc": lambda: _words(*(nv.nvmlDeviceGetTotalEccErrors(handle, kind, n) for kind in (0, 1) for n in (0, 1))),
        "remap": lambda: _words(*nv.nvmlDeviceGetRemappedRows(handle)),
        "fabric": lambda: (found := child.fabric(handle)) and _words(*found),
        f"field.{child.RECOVERY_ACTION_FIELD}": lambda: _field(handle, child.RECOVERY_ACTION_FIELD, 0),
        **{f"retired.{why}": lambda why=why: len(nv.nvmlDeviceGetRetiredPages(handle, why)) for why in (0, 1)},
        **{f"nvlink.{link}": lambda link=link: nv.nvmlDeviceGetNvLinkState(handle, link) for link in links},
        **{f"field.{i}.{scope}": lambda i=i, scope=scope: _field(handle, i, scope) for i, scope in fields},
    }


def _answers(index):
    handle = nv.nvmlDeviceGetHandleByIndex(index)
    found = {"uuid": f"GPU-00000000-0000-0000-0000-{index:012}", "serial": str(index)}
    for name, call in _calls(handle).items():
        try:
            if (answer := call()) is not None:
                found[name] = str(answer)
        except nv.NVMLError as error:
            # The simulated library takes a missing file for "not supported".
            if error.value != nv.NVML_ERROR_NOT_SUPPORTED:
                found[name] = f"!{error.value}"
    parts = child.measure(handle, {"mig": child.mig_devices}).get("mig", ()) if found.get("mig_mode") == "1" else ()
    return found | {f"mig.{slot}": f"MIG-00000000-0000-0000-{slot:04}-{index:012}" for slot in range(len(parts))}


def record():
    nv.nvmlInit()
    try:
        return {"driver": nv.nvmlSystemGetDriverVersion(), "gpus": list(map(_answers, range(nv.nvmlDeviceGetCount())))}
    finally:
        nv.nvmlShutdown()
