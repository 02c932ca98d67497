"""Events for the jobs that pay for a recovery: those that are evicted, and those that a hold keeps waiting.

The queues that carry a hold are told too.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from backstop_core.faults import CLOCK_SLACK
from backstop_core.notices import Notice
from backstop_core.text import listed
from backstop_reconciler.model.actions import AddHold, Plan, job_events
from backstop_reconciler.model.directory import anonymous
from backstop_reconciler.model.queueing import FlavorResource, Workload
from backstop_reconciler.model.routes import Pool, flavor_change
from backstop_reconciler.model.stored import HOLDS, Recovery
from backstop_reconciler.schedulers.kueue.holds import diff
from backstop_reconciler.schedulers.kueue.recovery.allocation import Allocation, RecoveringJob
from backstop_reconciler.schedulers.kueue.view import View

MOST_NAMED = 12


def _victims(view: View, workload: Workload) -> list[Workload]:
    """Those that Kueue has evicted for this recovery. It may have evicted others when it first admitted the job."""
    assert workload.recovery
    since = int(workload.recovery.since) - CLOCK_SLACK
    found = (victim for victim in view.index.evicted_for[workload.uid] if (victim.evicted_at or 0) >= since)
    return sorted(found, key=lambda victim: str(victim.ref))


def who_paid(view: View, workload: Workload) -> str:
    victims = _victims(view, workload)
    named = (f"{victim.ref} ({'parked' if victim.parked else 'preempted'})" for victim in victims)
    return f"Evicted for it: {listed(named, MOST_NAMED)}" if victims else "No other job was evicted for it"


def new_flavor(view: View, workload: Workload) -> str:
    """A sentence, if Kueue has admitted the job on other flavors than it had."""
    assert workload.recovery
    had = {FlavorResource(flavor, resource): amount for flavor, resource, amount in workload.recovery.usage}
    change = flavor_change(view.gpu_usage(had), view.gpu_usage(workload.usage))
    return f"It has moved {change}" if change else ""


def preempted(view: View) -> Iterator[Notice]:
    """For each job that Kueue has preempted for a recovery. A parked one has had its Event."""
    for workload in view.tracked_workloads:
        if (recovery := workload.recovery) and workload.in_recovery:
            for victim in (victim for victim in _victims(view, workload) if not victim.parked):
                job, cause = name_for(view, victim, workload), cause_for(victim, workload, recovery)
                message = f"Kueue preempted it to make room for {job}. {cause}"
                yield from job_events(victim, "PreemptedForRecovery", message, recovery.since)


def name_for(view: View, reader: Workload, workload: Workload) -> str:
    """How a recovering job is named to the owner of a job that makes room for it."""
    if reader.ref.namespace != workload.ref.namespace:
        return anonymous(workload, view.queue_name(workload))
    job = next((f"{owner.kind} {owner}" for owner in workload.owners if owner.kind != "Pod"), "the job")
    return f"{job} (Workload {workload.ref})"


def cause_for(reader: Workload, workload: Workload, recovery: Recovery) -> str:
    """A cause may name the broken job's pods, so another namespace learns only the node."""
    if reader.ref.namespace == workload.ref.namespace:
        return recovery.cause
    return f"That job lost the use of node {recovery.nodes[0]}" if recovery.nodes else "That job lost a node"


def refused_writes(view: View, jobs: Iterable[RecoveringJob], planned: Plan) -> Iterator[Notice]:
    """For each job whose recovery waits for a write that the API server refuses."""
    refused = view.snapshot.state.refused_writes
    awaiting_holds = {action.target for steps in planned.after_holds for action in steps}
    reserving = {a.hold.earmark_for for a in planned.actions if isinstance(a, AddHold)}
    for workload in (job.workload for job in jobs if refused):
        if workload.uid in refused:
            why = f"the API server refuses our write: {refused[workload.uid]}"
        elif HOLDS in refused and (workload.ref in awaiting_holds or workload.uid in reserving):
            why = f"the API server refuses the hold that must come first: {refused[HOLDS]}"
        else:
            continue
        told = job_events(workload, "WriteRefused", f"It cannot be recovered, since {why}", workload.reserved_at)
        yield from (dataclasses.replace(notice, why=why) for notice in told)


def carriers(view: View, pools: Sequence[Pool]) -> Iterator[Notice]:
    """On each ClusterQueue that carries a hold, and on its LocalQueues, where its users look."""
    if view.recovery_just_started:
        return
    carried: dict[str, Counter[tuple[str, tuple[str, ...]]]] = {}
    holds = [w.hold for w in view.holds if w.hold and w.running and w.hold.nodes]
    # While a hold still names other nodes, the Event would give an amount that does not go with its nodes.
    unsettled = {hold.queue for hold in holds if hold.nodes != diff.lost_nodes(hold, pools)}
    for hold in (hold for hold in holds if hold.queue not in unsettled):
        amounts = {(flavor_resource.resource, hold.nodes): amount for flavor_resource, amount in hold.usage.items()}
        carried.setdefault(hold.queue, Counter()).update(amounts)
    told = [(queue.name, queue.ref) for queue in view.snapshot.queues if queue.name in carried and not queue.ours]
    told += [(local.queue, local.ref) for local in view.snapshot.local_queues if not local.ours] if told else []
    for queue, about in told:
        for (resource, nodes), amount in carried.get(queue, {}).items():
            message = (
                f"{amount} {resource} of the quota of ClusterQueue {queue} are held, since GPUs are lost on "
                f"{listed(nodes)}. They come back when those nodes do"
            )
            yield Notice(about, "CarriesHold", message, f"{amount} {resource} {nodes}")


def kept_waiting(view: View, allocated: Allocation, moving: Collection[str]) -> Iterator[Notice]:
    """For each pending Workload that would fit in its queue's own quota if we did not hold some of it."""
    for (account, flavor_resource), amount in allocated.holds.items():
        unused = allocated.staying.unused(account, flavor_resource)
        for workload in () if account.is_cohort else view.pending_in(account.name):
            needs = workload.demand.get(flavor_resource.resource, 0)
            # From 0.18 on, Kueue writes no verdict on a Workload that is like one that it has refused.
            refused = workload.seen_by_kueue or view.now - workload.created > view.settings.recovery.stranded_for
            if refused and workload.uid not in moving and unused - amount < needs <= unused:
                pool = next(
                    p
                    for p in allocated.pools
                    if p.resource == flavor_resource.resource and flavor_resource.flavor in p.flavors
                )
                message = f"It needs {needs} {flavor_resource.resource}; {pool}. It waits in the queue"
                yield from job_events(workload, "WaitingForCapacity", message, pool.usable)
