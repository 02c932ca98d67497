"""How clouds and operators announce maintenance on a Node. docs/operate/maintenance.md is generated from this table."""

from collections.abc import Iterable
from typing import NamedTuple

from backstop_core.settings import ConditionSignal, Maintenance, MarkSignal, SignalPreset


class Signals(NamedTuple):
    conditions: tuple[ConditionSignal, ...] = ()
    labels: tuple[MarkSignal, ...] = ()
    taints: tuple[MarkSignal, ...] = ()
    annotations: tuple[MarkSignal, ...] = ()


def _once_cordoned(key: str, values: str = "", means: str = "planned") -> MarkSignal:
    """For a sender that cordons a node when its turn comes. A cordon of ours would be taken for the sender's own."""
    return MarkSignal.model_validate({"key": key, "values": values.split(), "means": means, "whenCordoned": True})


_AWS = "aws-node-termination-handler/"
_UPGRADE = "nvidia.com/gpu-driver-upgrade-state"

PRESETS: dict[SignalPreset, Signals] = {
    "kubernetes": Signals((ConditionSignal(type="MaintenancePlanned"), ConditionSignal(type="MaintenanceInProgress"))),
    "gke": Signals(
        labels=(
            MarkSignal(key="cloud.google.com/scheduled-maintenance-time", means="timed"),
            MarkSignal(key="cloud.google.com/active-node-maintenance", values=("ONGOING",), means="now"),
        ),
        taints=(MarkSignal(key="cloud.google.com/impending-node-termination", means="now"),),
    ),
    "aks": Signals(
        # The condition is also true for a Freeze, which pauses the machine for seconds and harms no job.
        (
            ConditionSignal(
                type="VMEventScheduled", messages=("Reboot*", "Redeploy*", "Preempt*", "Terminate*"), means="timed"
            ),
        ),
        taints=(MarkSignal(key="remediator.kubernetes.azure.com/unschedulable", means="now"),),
    ),
    "aws": Signals(
        taints=(
            MarkSignal(key=f"{_AWS}scheduled-maintenance", means="now"),
            MarkSignal(key=f"{_AWS}spot-itn", means="now"),
            MarkSignal(key=f"{_AWS}asg-lifecycle-termination", means="now"),
            MarkSignal(key=f"{_AWS}rebalance-recommendation"),
        )
    ),
    "coreweave": Signals(labels=(_once_cordoned("node.coreweave.cloud/pending-state", "production-* triage"),)),
    "nebius": Signals((ConditionSignal(type="NebiusMaintenanceScheduled"),)),
    # Karpenter may wait for a pod without end, so its taint is no reason to stop a job that has no room.
    "karpenter": Signals(taints=(MarkSignal(key="karpenter.sh/disrupted"),)),
    # kured annotates every node that needs a reboot, before it takes its lock.
    "kured": Signals(annotations=(_once_cordoned("weave.works/kured-reboot-in-progress", means="now"),)),
    "gpu-operator": Signals(
        labels=(
            _once_cordoned(_UPGRADE, "pod-deletion-required drain-required", "now"),
            _once_cordoned(
                _UPGRADE,
                "cordon-required wait-for-jobs-required node-maintenance-required post-maintenance-required "
                "pod-restart-required validation-required",
            ),
        )
    ),
}


def in_force(settings: Maintenance) -> Signals:
    own = Signals(settings.conditions, settings.labels, settings.taints, settings.annotations)
    return _joined((own, *(PRESETS[name] for name in settings.presets)))


def _joined(parts: Iterable[Signals]) -> Signals:
    return Signals(*(sum(rules, ()) for rules in zip(*parts, strict=True)))
