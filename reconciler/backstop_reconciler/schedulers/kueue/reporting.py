"""Notices that go with no action: the breaker, lost capacity, and jobs that a hold keeps waiting."""

from collections.abc import Collection, Iterator, Mapping

from backstop_core import names
from backstop_core.notices import Notice, Ref
from backstop_reconciler.fleet.losses import Breaker, Loss
from backstop_reconciler.model.actions import tell
from backstop_reconciler.model.stored import STATE_CONFIGMAP, State
from backstop_reconciler.schedulers.kueue.outlook import Outlook
from backstop_reconciler.schedulers.kueue.view import View

STATE_REF = Ref("v1", "ConfigMap", names.NAMESPACE, STATE_CONFIGMAP, "")


def kept_waiting(view: View, survey: Outlook, moving: Collection[str]) -> Iterator[Notice]:
    """Tells pending Workloads that their queue's own quota would admit, were some of it not held."""
    for (account, what), amount in survey.holds.items():
        unused = survey.staying.unused(account, what)
        for workload in () if account.is_cohort else view.pending_in(account.name):
            needs = workload.demand.get(what.resource, 0)
            if workload.considered and workload.uid not in moving and unused - amount < needs <= unused:
                pool = next(p for p in survey.pools if p.resource == what.resource and what.flavor in p.flavors)
                message = f"It needs {needs} {what.resource}; {pool}. It waits in the queue"
                yield from tell(workload, "WaitingForCapacity", message, pool.usable)


def fleet(before: State, breaker: Breaker, lost: Mapping[str, Loss]) -> Iterator[Notice]:
    # Said once it is saved, since only then does it have a start that stays put.
    if before.breaker_from is not None and breaker.open_from is not None:
        message = (
            f"{len(breaker.faulty)} of {breaker.fleet} GPU nodes failed within one window "
            f"({', '.join(breaker.faulty[:10])}). Nothing is requeued, parked or granted until fewer are faulty"
        )
        yield Notice(STATE_REF, "BreakerOpened", message, str(before.breaker_from))
    elif before.breaker_from is not None:
        yield Notice(STATE_REF, "BreakerClosed", "Recoveries resume", str(before.breaker_from), warning=False)
    for loss in lost.values():
        if (gap := loss.withdrawn) and not loss.explained:
            short = {name: (loss.node.allocatable.get(name, 0), count) for name, count in gap.inventory.items()}
            listed = ", ".join(f"{has} of {had} {name}" for name, (has, had) in short.items() if has < had)
            yield Notice(loss.node.ref, "CapacityLost", f"It offers only {listed}", str(gap.since))
