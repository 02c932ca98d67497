"""Sets of identical pods, and those that a Workload would start."""

import dataclasses
from collections.abc import Mapping, Sequence

from backstop_core import quantity
from backstop_reconciler.model.kubernetes import HOST_PORT, Placement, Pod, Requirement
from backstop_reconciler.model.labels import NO_LABELS, Labels
from backstop_reconciler.model.queueing import Flavor, Workload


@dataclasses.dataclass(frozen=True, slots=True)
class Shape:
    """Some identical pods."""

    count: int
    requests: quantity.Amounts
    placement: Placement
    namespace: str = ""
    """Without one, it is not known who they are, so rules about other pods and about volumes are passed over."""
    labels: Labels = NO_LABELS
    job: Workload | None = dataclasses.field(default=None, compare=False, repr=False)
    pod_set: str = ""
    """Set while it is only that pod set's template. `Room.resolve` gives the pods that would be made from it."""

    def __str__(self) -> str:
        shown = sorted(self.requests.keys() - {"pods"}, key=lambda name: ("/" not in name, name))
        return ", ".join(f"{quantity.show(name, self.requests[name])} {name}" for name in shown) or "no resources"

    def times(self, count: int) -> "Shape":
        return Shape(count, self.requests, self.placement, self.namespace, self.labels, self.job, self.pod_set)

    def placed(self, placement: Placement) -> "Shape":
        return dataclasses.replace(self, placement=placement)


def shape_of(pod: Pod) -> Shape:
    return Shape(1, pod.requests, pod.placement, pod.namespace, pod.labels)


def gang(workload: Workload, assigned: Sequence[Mapping[str, str]], flavors: Mapping[str, Flavor]) -> list[Shape]:
    """The Workload's pods as they would be started in these flavors, the hardest to place first."""
    shapes, namespace = [], workload.ref.namespace
    for pod_set, by_resource in zip(workload.pod_sets, assigned, strict=True):
        used = [flavors[name] for name in sorted(set(by_resource.values())) if name in flavors]
        labels = tuple(Requirement(key, "In", (value,)) for f in used for key, value in f.labels.items())
        labels += tuple(Requirement(key, "Exists") for f in used for key in f.levels)
        placement = dataclasses.replace(
            pod_set.placement,
            required=pod_set.placement.required + labels,
            tolerations=pod_set.placement.tolerations + tuple(rule for f in used for rule in f.tolerations),
        )
        shapes.append(
            Shape(pod_set.count, pod_set.requests, placement, namespace, pod_set.labels, workload, pod_set.name)
        )
    return sorted(shapes, key=difficulty, reverse=True)


def admitted_gang(workload: Workload, flavors: Mapping[str, Flavor]) -> list[Shape]:
    """The pods that it has quota for."""
    pod_sets = tuple(dataclasses.replace(pod_set, count=pod_set.admitted_count or 0) for pod_set in workload.pod_sets)
    return gang(dataclasses.replace(workload, pod_sets=pod_sets), [p.flavors for p in pod_sets], flavors)


def difficulty(shape: Shape) -> tuple[int, int, int]:
    devices, placement = sum(amount for name, amount in shape.requests.items() if "/" in name), shape.placement
    limits = len(placement.required) + len(placement.any_of) + len(placement.volumes)
    return devices, limits, shape.requests.get("cpu", 0)


def slots(requests: quantity.Amounts, allocatable: quantity.Amounts, used: quantity.Amounts) -> int:
    """How many such pods a node has room for."""
    room = None
    for name, amount in requests.items():
        if amount:
            free = (allocatable.get(name) or name.startswith(HOST_PORT)) - used.get(name, 0)
            if free < amount:
                return 0
            room = free // amount if room is None else min(room, free // amount)
    return room or 0
