"""Names of earlier releases that our own code no longer uses. `_moved.py` gives them their old paths."""

from collections.abc import Iterator, Mapping

from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model import Workload
from backstop_reconciler.model.actions import Advance, Plan
from backstop_reconciler.model.findings import Guarantee
from backstop_reconciler.model.stored import State
from backstop_reconciler.planning import observing, rehearsal
from backstop_reconciler.recovery import machine
from backstop_reconciler.schedulers.kueue import closing, reclaiming
from backstop_reconciler.schedulers.kueue.doctor import guarantees
from backstop_reconciler.schedulers.kueue.quota.ledger import Ledger
from backstop_reconciler.schedulers.kueue.routing.guarantee import Guarantors
from backstop_reconciler.schedulers.kueue.view import View
from backstop_reconciler.schedulers.volcano import restarts

OPEN = ("requeuing", "parked")
VERDICT_SECONDS = 0.25


def has_stopped(workload: Workload) -> bool:
    return workload.has_stopped


def finish(view: View, workload: Workload, outcome: str, message: str, warning: bool = True) -> Advance:
    assert workload.recovery
    return closing.write(workload, machine.end(workload.recovery, view.now, outcome, message, warning))


def rehearse(view: View, ledger: Ledger, guarantors: Guarantors, knows_pods: bool) -> Iterator[Guarantee]:
    return guarantees.judge(view, ledger, guarantors, knows_pods, rehearsal.of_gpu_under)


def kueue_plan(view: View, lost: Mapping[str, Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    plan, state = reclaiming.plan(view, lost, breaker_open, state)
    return observing.for_mode(plan, view.settings), state


def volcano_plan(view: View, losses: Mapping[str, Loss], breaker_open: bool, state: State) -> tuple[Plan, State]:
    plan, state = restarts.plan(view, losses, breaker_open, state)
    return observing.for_mode(plan, view.settings), state
