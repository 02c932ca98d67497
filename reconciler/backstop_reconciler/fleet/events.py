"""Events about the fleet: the breaker, lost capacity, and stored values that this release does not know."""

from collections.abc import Iterator, Mapping

from backstop_core import stored
from backstop_core.notices import Notice, Ref
from backstop_core.quantity import Amounts
from backstop_core.text import duration, listed
from backstop_reconciler.fleet import clocks
from backstop_reconciler.fleet.breaker import Breaker
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.node_index import has_faults
from backstop_reconciler.model.stored import STATE_REF, VERSION, Recovery, State, Unfit
from backstop_reconciler.model.view import ClusterView


def fleet(before: State, breaker: Breaker, lost: Mapping[str, Loss]) -> Iterator[Notice]:
    # The Event waits until the state is saved. Its key is the saved start, so it is posted only once.
    if before.breaker_from is not None and breaker.open_from is not None:
        message = (
            f"{len(breaker.faulty)} of {breaker.fleet} GPU nodes failed within one window "
            f"({', '.join(breaker.faulty[:10])}). Nothing is requeued, parked or granted until fewer are faulty"
        )
        yield Notice(STATE_REF, "BreakerOpened", message, str(before.breaker_from))
    elif before.breaker_from is not None:
        yield Notice(STATE_REF, "BreakerClosed", "Recoveries resume", str(before.breaker_from), warning=False)
    for loss in lost.values():
        if loss.gone and loss.gone.cause == "NotReady":
            message = "It is not ready, so its GPUs count as lost"
            yield Notice(loss.node.ref, "NodeDown", message, str(loss.gone.since))
        if (drop := loss.withdrawn) and not loss.explained:
            message = f"It {shortage(loss.node, drop.inventory)}"
            yield Notice(loss.node.ref, "CapacityLost", message, str(max(drop.times)))


def shortage(node: Node, inventory: Amounts) -> str:
    """Such as "offers only 7 of 8 nvidia.com/gpu", with the cause if its agent knows that no GPU is to blame."""
    amounts = ", ".join(
        f"{has} of {had} {name}" for name, had in inventory.items() if (has := node.allocatable.get(name, 0)) < had
    )
    cause = ", since its device plugin is not running" if node.record and node.record.plugin_away else ""
    return f"offers only {amounts}{cause}"


def wrong_clocks(view: ClusterView) -> Iterator[Notice]:
    """Only for nodes with a grave fault, since that is when their clocks matter to us."""
    for node in view.node_index.where(has_faults):
        grave = (fault for fault in node.faults if fault.wants_fence)
        offsets = (fault.since - clocks.began(node, fault, view.snapshot.state, view.now) for fault in grave)
        if ahead := round(max(offsets, key=abs, default=0)):
            message = (
                f"Its clock seems to be {duration(abs(ahead))} {'fast' if ahead > 0 else 'slow'}. The times of "
                "its faults are corrected by that much. Check its time service"
            )
            yield Notice(node.ref, "ClockSkew", message)


def not_understood(view: ClusterView) -> Iterator[Notice]:
    """For our state and the Workloads' annotations. Each agent reports on its own Node's."""
    documents: list[tuple[Ref, State | Recovery | Unfit | None]] = [(STATE_REF, view.snapshot.state)]
    documents += [(w.ref, document) for w in view.tracked_workloads for document in (w.recovery, w.unfit)]
    for about, document in documents:
        if document:
            later = [f"version: {document.version}"] if document.version != VERSION else []
            if parts := sorted({*later, *stored.not_understood(document)}):
                yield Notice(about, "NotUnderstood", stored.describe(parts), listed(parts))
