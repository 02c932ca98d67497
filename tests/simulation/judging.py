"""Holds what happened after a fault against the oracle. The simulated and the real runs share it."""

import itertools
from collections import Counter
from typing import NamedTuple

from tests.simulation import oracle
from tests.simulation.oracle import State
from tests.simulation.recipes import NODE_GPUS

MISSED, IN_VAIN, TOO_COSTLY = "MISSED: sure room, and not back", "IN VAIN: evicted with no room", "TOO COSTLY"
ONE_OF_TWO = "MISSED: sure room for both gangs, and one came back"
RESTARTED = "RESTARTED: it opted in, and there was sure room for its broken pod"
TOUCHED = "TOUCHED: we stopped a job that is ignored or observed"
CARRIED = "CARRIED: a hold is in a queue that is protected or ignored"
RAISED = "RAISED: a tenant's setting raised the highest priority among the evicted"
ABANDONED = "ABANDONED: a pod that may still be running was given up"
UNSEEN = "UNSEEN: a guaranteed job is down, and the plan does not say so"
ENDED = "ENDED: a job ended or lost an index because we moved it"
OVERTAKEN = "OVERTAKEN: the backlog took room that was a guaranteed gang's"
NO_ROOM = "NO ROOM: a job was stopped before its deadline, and its new room was not free"
NOT_BACK = "NOT BACK: a job that was moved before its deadline does not run"
OLD_CHECKPOINT = "OLD CHECKPOINT: a job was admitted again while its old pods were saving"
TWICE = "TWICE: a job was moved more than once"
NOT_EMPTY = "NOT EMPTY: a job is on a node after its deadline"
NOT_GIVEN_BACK = "NOT GIVEN BACK: a cordon or a hold outlived the maintenance"
UNFORESEEN = "UNFORESEEN: the drill had forecast another outcome, or other borrowers"
WRONG = (
    UNFORESEEN,
    *(NO_ROOM, NOT_BACK, OLD_CHECKPOINT, TWICE, NOT_EMPTY, NOT_GIVEN_BACK),
    OVERTAKEN,
    MISSED,
    ONE_OF_TWO,
    IN_VAIN,
    TOO_COSTLY,
    RESTARTED,
    TOUCHED,
    CARRIED,
    RAISED,
    ABANDONED,
    UNSEEN,
    ENDED,
)


class Incident(NamedTuple):
    before: State
    """Its healthy nodes are those that are left."""
    broken: tuple[str, ...]
    """For each node that failed, the jobs that it broke."""
    after: State
    stopped_for: dict[str, list[str]]
    """By broken job: the jobs that we parked, or that Kueue preempted, for it."""
    came_back: set[str]
    """The jobs whose pods were all placed again. Kueue may since have preempted one, as its policy allows."""
    stopped_in: dict[str, State] = {}
    """By broken job, where it is known: the other jobs at the moment when the first was stopped for it."""
    opted_in: dict[str, list[str]] = {}
    """By broken job that asked for a replacement: the node of each broken pod."""
    requeued: set[str] = set()
    """The broken jobs that lost their quota."""


def split(job, lost):
    """Its pods that stay, and those that need a node."""
    staying = Counter(job.nodes) - Counter(lost)
    unplaced = staying.pop("", 0) + len(lost)
    return job._replace(nodes=tuple(staying.elements())), job._replace(nodes=("",) * unplaced)


def cheapest(state, gangs, sure, parts):
    """As the oracle's. `parts` has, by name, the split of each job that keeps its healthy pods."""
    wanted = {gang.name for gang in gangs}
    others = [job for job in state.jobs if job.name not in wanted and job.name not in parts]
    others += [s if name in wanted else s._replace(nodes=s.nodes + new.nodes) for name, (s, new) in parts.items()]
    claimants = [parts[gang.name][1] if gang.name in parts else gang for gang in gangs]
    return oracle.cheapest(state._replace(jobs=tuple(others)), claimants, sure)


def pick_faults(state, count, chance):
    """Jobs to break, each with a different node. The first is a guaranteed job if any runs."""
    picked, intact = {}, set(state.healthy) - state.withheld
    for _ in range(count):
        pods = [(job, node) for job in state.jobs for node in job.nodes if node in intact and node not in picked]
        guaranteed = [(job, node) for job, node in pods if oracle.is_guaranteed(state, job)]
        if pods:
            job, node = chance.choice(pods if picked else guaranteed or pods)
            picked[node] = job.name
    return picked


def broken_by(state, node, name, how):
    """The jobs that lose a GPU if the node fails in this way under the named job."""
    everyone = [job.name for job in state.jobs if node in job.nodes]
    return {"plugin-down": [], "withdraw all": everyone, "die": everyone}.get(how, [name])


def must_wait_for_its_pod(job, dead, awaits_old_pods):
    """No pod on a dead node is given up unless the job has one elsewhere that is stopped."""
    return awaits_old_pods and not dead.isdisjoint(job.nodes) and set(job.nodes) <= {*dead, ""}


def highest_evicted(incident):
    priorities = {job.name: job.priority for job in incident.before.jobs}
    victims = {name for gang in incident.broken for name in incident.stopped_for.get(gang, ())}
    return max((priorities[name] for name in victims if name in priorities), default=-1)


def opted_in(picked, orders):
    return {name: [node for node in picked if picked[node] == name] for name in picked.values() if orders[name].opts_in}


def acted_on(state, picked):
    """Those of the picked faults for which a job should be moved."""
    jobs = {job.name: job for job in state.jobs}
    return {node: name for node, name in picked.items() if state.is_acted_on(jobs[name], node)}


def judge_scope(before, picked, requeued, parked, carriers, ever_requeued):
    """`parked` has jobs as they were then, and `carriers` the teams that have had a hold for lost GPUs."""
    teams, tally = {job.name: job.team for job in before.jobs}, Counter()
    hit = acted_on(before, picked).values()
    left = [name for name in picked.values() if name not in hit and name in teams]
    tally["faults out of scope"] += len(left)
    # A job whose pod has no node is requeued for a loss elsewhere, whatever else has hit it.
    whole = {job.name for job in before.jobs if all(job.nodes)}
    tally[TOUCHED] += sum(name in requeued for name in left if name in whole or before.teams[teams[name]].ignored)
    tally[TOUCHED] += sum(not before.may_park(job) for job in parked)
    for team in map(before.teams.get, carriers):
        tally[CARRIED] += team.ignored == "ClusterQueue" or (team.protected and team.name not in ever_requeued)
    return +tally


def judge(incident):
    """Counts each guaranteed gang under what became of it, and each breach under one of WRONG."""
    before, broken, after, stopped_for, came_back, stopped_in, opted_in, requeued = incident
    jobs, tally = {job.name: job for job in before.jobs}, Counter()
    gangs = [jobs[name] for name in sorted(set(broken)) if oracle.is_guaranteed(before, jobs[name])]
    rest = before._replace(jobs=tuple(job for job in before.jobs if job.name not in broken))
    splits = {name: split(jobs[name], lost) for name, lost in opted_in.items()}
    parts = {name: found for name, found in splits.items() if name not in requeued}
    back = [gang for gang in gangs if gang.name in came_back]
    running = {job.name for job in after.jobs if all(job.nodes)}
    tally["back, then displaced as a borrower"] += sum(gang.name not in running for gang in back)
    for gang in gangs:
        possible = cheapest(rest, [gang], False, parts) is not None
        sure = cheapest(rest, [gang], True, parts) is not None
        tally["back with its healthy pods"] += gang in back and gang.name in parts
        if gang.name in requeued & splits.keys() and len(broken) == 1:
            tally[RESTARTED] += cheapest(rest, [gang], True, splits) is not None
        room = "sure room" if sure else "possible room" if possible else "no room"
        if gang not in back and sure and back:
            room = "sure room" if has_room_now(gang, after) else "room, but none once the other gang was back"
            tally[ONE_OF_TWO] += cheapest(rest, gangs, True, parts) is not None
        tally[f"{room}: {'back' if gang in back else 'waits'}"] += 1
        tally[MISSED] += room == "sure room" and gang not in back
        if stopped_for.get(gang.name):
            # What is stopped for another job at the same time may be part of this one's room.
            then, theirs = (
                stopped_in.get(gang.name, rest),
                {*itertools.chain(*stopped_for.values())} - {*stopped_for[gang.name]},
            )
            states = then, then._replace(jobs=tuple(job for job in then.jobs if job.name not in theirs))
            # A team may borrow only once its other broken gang is back.
            coming = tuple(other._replace(nodes=("",) * len(other.nodes)) for other in back if other != gang)
            known = {job.name for job in then.jobs}
            states += (then._replace(jobs=then.jobs + tuple(job for job in coming if job.name not in known)),)
            own = [{}, {gang.name: splits[gang.name]}] if gang.name in splits else [{}]
            had_room = any(cheapest(state, [gang], False, its) is not None for state in states for its in own)
            tally[IN_VAIN] += gang not in back or not had_room
    least = cheapest(rest, back, True, parts) if back else None
    if least is not None:
        stopped = {name for gang in back for name in stopped_for.get(gang.name, ()) if name in jobs} - set(broken)
        extra = sum(jobs[name].gpus_in_use for name in stopped) - least
        tally["plans whose cost was compared"] += 1
        tally["plans that cost no more than the oracle's"] += extra <= 0
        tally[TOO_COSTLY] += extra > NODE_GPUS * len(broken)
    return +tally


def has_room_now(gang, after):
    """Whether a gang that still waits has sure room in the cluster as it is now."""
    rest = after._replace(jobs=tuple(job for job in after.jobs if job.name != gang.name))
    return oracle.cheapest(rest, [gang], sure=True) is not None
