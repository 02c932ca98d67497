"""What would become of a recovering job if it were left to Kueue, and what speaks against that."""

from dataclasses import dataclass

from backstop_reconciler.model.decisions import Forecast
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue import admission, doubts
from backstop_reconciler.schedulers.kueue.parking import search, sparing
from backstop_reconciler.schedulers.kueue.parking.borrowers import Limits
from backstop_reconciler.schedulers.kueue.quota.ledger import Account, Ledger
from backstop_reconciler.schedulers.kueue.view import View

PREEMPTION_SECONDS = 15
"""How long we wait for Kueue to preempt. Before 0.16.9, 0.17.4 and 0.18 it can stall on a preemption for ever."""


@dataclass(frozen=True, slots=True)
class KueueOption:
    admission: admission.Admission
    shapes: list[fit.Shape]
    """The job's pods, on the flavors that Kueue would give it or else on those that it had."""
    pods_fit: bool
    """The pods fit once Kueue's victims have gone, and those victims are ones that may go."""
    flavor_change: str

    @property
    def forecast(self) -> Forecast:
        return self.admission.whole

    @property
    def places_gang(self) -> bool:
        return self.forecast.outcome != "blocked" and self.pods_fit


def of(view: View, ledger: Ledger, room: fit.Room, workload: Workload, queue: Account, limits: Limits) -> KueueOption:
    foreseen = admission.foresee(view, ledger, room, workload, queue)
    forecast = foreseen.whole
    had = {claimed.resource: claimed.flavor for claimed in view.claim(workload)}
    shapes = foreseen.shapes or fit.gang(workload, forecast.flavors or [had] * len(workload.pod_sets), view.flavors)
    # A preempted hold frees quota, but no GPU.
    pods_fit = (
        foreseen.pods_fit
        and not any(victim.hold or victim.uid in limits.untouchable for victim in foreseen.forecast.victims)
        and not _borrows_only_through_our_hold(ledger, foreseen.forecast, queue)
    )
    return KueueOption(foreseen, shapes, pods_fit, search.changed_flavor(view, workload, forecast))


def drawback(view: View, ledger: Ledger, workload: Workload, option: KueueOption, care: sparing.Care | None) -> str:
    """Why parking would be better than this option at any cost. Nothing if the option is acceptable."""
    forecast = option.forecast
    if forecast.outcome == "blocked":
        return f"Kueue would not reclaim for it ({forecast.reasons[0]})"
    if not option.pods_fit and option.admission.sees_nodes:
        return "Kueue would preempt by priority and age until its pods fit, whatever that costs"
    if not option.pods_fit:
        return "Kueue's own choice would leave no nodes on which all its pods fit"
    if forecast.victims and _is_preemption_overdue(view, workload):
        return "Kueue has not preempted for it"
    if objection := _objection(view, ledger, forecast, care):
        return f"Kueue would preempt {objection}"
    return doubts.of_victims(view, forecast) if workload.running else ""


def _objection(view: View, ledger: Ledger, forecast: Forecast, care: sparing.Care | None) -> str:
    """Which of Kueue's victims we would rather spare, in words."""
    victims = forecast.victims
    if labelled := next(filter(None, (view.ignoring(victim) for victim in victims if not victim.hold)), ""):
        return f"a job of the exempt {labelled}"
    # Kueue may readmit its victim at any time. We wait until that is safe.
    if any(survival.lingering(view, victim) for victim in victims):
        return "a job that fails if it resumes while its old pods are ending"
    if care and not care.chosen.issuperset(sparing.harms(view, victims, ledger.lacks)):
        return "work that does not survive it, or against a disruption budget"
    return "a job of a higher priority" if care and not all(care.allows(view, victim) for victim in victims) else ""


def _borrows_only_through_our_hold(ledger: Ledger, forecast: Forecast, claimant: Account) -> bool:
    """Whether Kueue would preempt in a queue that borrows only because one of our holds is in it."""
    others = {victim.queue for victim in forecast.victims} - {claimant.name}
    unheld = ledger.without_holds() if others else ledger
    return not all(unheld.borrows(unheld.tree.queues[name], forecast.usage) for name in others)


def _is_preemption_overdue(view: View, workload: Workload) -> bool:
    due = workload.recovery.preemption_due if workload.recovery and workload.pending else 0
    return bool(due) and view.now - due >= PREEMPTION_SECONDS
