"""Files for the commands that read them, at any size."""

import json
import random

import yaml

from backstop_sandbox import objects
from bench import fleet

NOISE = (
    "eth{n}: renamed from veth{n:x}",
    "IPv6: ADDRCONF(NETDEV_CHANGE): cali{n:x}: link becomes ready",
    'audit: type=1400 audit({n}.1:{n}): apparmor="STATUS" operation="profile_load" pid={n} comm="apparmor_parser"',
    "mlx5_core 0000:1c:00.0: mlx5_pcie_event:301:(pid {n}): PCIe slot advertised sufficient power (75W).",
    "EXT4-fs (nvme{n}n1): mounted filesystem with ordered data mode. Quota mode: none.",
    "python[{n}]: segfault at 0 ip 00007f{n:08x} sp 00007ffd error 4 in libc.so.6",
    "nvidia-nvswitch0: open (major=506)",
)


def _objects(nodes):
    yield from fleet.queues(nodes, gangs=False)
    yield from (item for index in range(nodes) for item in fleet.jobs(index) if item["kind"] == "Workload")
    for index in range(nodes):
        item = fleet.workload(
            f"p{index}", f"owner-{index % fleet.OWNERS}", (1, 2, 4, 8)[index // 50 % 4], admitted=False
        )
        item["spec"]["priority"] = index // 200 % 3
        yield item


def dump(nodes, as_yaml):
    """Five Workloads for each node, one of them pending, as kubectl prints them."""
    plain = [{**item, "metadata": item["metadata"] | {"managedFields": []}} for item in _objects(nodes)]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": plain}, indent=4)
    return yaml.dump(json.loads(text), Dumper=yaml.CSafeDumper) if as_yaml else text


def manifests(jobs):
    """JobSets and Jobs that have not been applied yet, with their queues."""
    items = list(fleet.queues(jobs // 4, gangs=False))
    for index in range(jobs):
        item = objects.job(f"j{index}", f"owner-{index % fleet.OWNERS}", template={"spec": fleet.spec(2)})
        if index % 2:
            spec = {"replicatedJobs": [{"name": "w", "template": {"spec": item["spec"]}}]}
            item |= {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "spec": spec}
        items.append(item)
    return yaml.dump_all(json.loads(json.dumps(items)), Dumper=yaml.CSafeDumper)


def kernel_log(lines):
    """A busy host's `dmesg`, with one Xid 79 at its end."""
    dice = random.Random(lines)
    said = [dice.choice(NOISE).format(n=dice.randrange(99999)) for _ in range(lines - 1)]
    said.append("NVRM: Xid (PCI:0000:1a:00): 79, pid=1, name=python, GPU has fallen off the bus.")
    return "".join(f"[{number / 10:12.6f}] {text}\n" for number, text in enumerate(said))
