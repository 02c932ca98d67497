"""Whether a fence stops the GPU Operator's driver upgrades.

A DaemonSet does not count a node whose taint it does not tolerate, although its pod stays there. The Operator
upgrades no node of the cluster while the count of its driver's pods is off.
"""

import json
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from backstop_core import names
from backstop_core.notices import Ref
from backstop_core.repair_labels import DEPLOY
from backstop_core.text import listed
from backstop_reconciler.fleet import daemons
from backstop_reconciler.model.kubernetes import DaemonSet
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import matching

DRIVER_LABEL = f"{DEPLOY}driver"


class Stall(NamedTuple):
    daemon_set: Ref
    fenced: list[str]
    """The nodes whose fence stops the upgrades now."""
    command: str

    @property
    def message(self) -> str:
        when = f"The fence of {listed(self.fenced)} stops" if self.fenced else "Any one fence would stop"
        cause = f"{self.daemon_set} does not tolerate our taint"
        return f"{when} the GPU Operator's driver upgrades on all nodes, since {cause}"


def stalls(view: ClusterView) -> Iterator[Stall]:
    for daemon_set in sorted(view.index.surroundings.daemon_sets.values(), key=lambda found: str(found.ref)):
        if daemons.is_kept_off(daemon_set) and any(rule.key == DRIVER_LABEL for rule in daemon_set.placement.required):
            nodes = [node for node in view.snapshot.nodes if matching.selects(daemon_set.placement, node)]
            if nodes:
                yield Stall(daemon_set.ref, sorted(node.name for node in nodes if node.fenced), _command(daemon_set))


def _command(daemon_set: DaemonSet) -> str:
    """The Operator undoes a change to its DaemonSets, so the object above is patched. Its list is replaced whole."""
    rules = [
        {key: value for key, value in rule._asdict().items() if value} for rule in daemon_set.placement.tolerations
    ]
    spec: dict[str, object] = {"tolerations": [*rules, {"key": names.TAINT, "operator": "Exists"}]}
    owner = daemon_set.owner
    if owner and owner.kind == "NVIDIADriver":
        target = "nvidiadriver", owner.name
    else:
        target, spec = ("clusterpolicy", owner.name if owner else "cluster-policy"), {"daemonsets": spec}
    return shlex.join(
        ("kubectl", "patch", *target, "--type=merge", "-p", json.dumps({"spec": spec}, separators=(",", ":")))
    )
