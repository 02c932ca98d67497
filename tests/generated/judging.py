"""Holds what happened after a fault against the oracle. The simulated and the real runs share it."""

import itertools
from collections import Counter
from typing import NamedTuple

from tests.generated import oracle
from tests.generated.oracle import State
from tests.generated.recipes import NODE_GPUS

MISSED, IN_VAIN, TOO_COSTLY = "MISSED: sure room, and not back", "IN VAIN: evicted with no room", "TOO COSTLY"
ONE_OF_TWO = "MISSED: sure room for both gangs, and one came back"
WRONG = (MISSED, ONE_OF_TWO, IN_VAIN, TOO_COSTLY)


class Incident(NamedTuple):
    before: State
    """Its healthy nodes are those that are left."""
    broken: tuple[str, ...]
    """One job for each node that failed."""
    after: State
    stopped_for: dict[str, list[str]]
    """By broken job: the jobs that we parked, or that Kueue preempted, for it."""
    came_back: set[str]
    """The jobs whose pods were all placed again. Kueue may since have preempted one, as its policy allows."""
    stopped_in: dict[str, State] = {}
    """By broken job, where it is known: the other jobs at the moment when the first was stopped for it."""


def pick_faults(state, count, chance):
    """Jobs to break, each with a different node. The first is a guaranteed job if any runs."""
    picked = {}
    for _ in range(count):
        pods = [(job, node) for job in state.jobs for node in job.nodes if node in state.healthy and node not in picked]
        guaranteed = [(job, node) for job, node in pods if oracle.is_guaranteed(state, job)]
        if pods:
            job, node = chance.choice(pods if picked else guaranteed or pods)
            picked[node] = job.name
    return picked


def judge(incident):
    """Counts each guaranteed gang under what became of it, and each breach under one of WRONG."""
    before, broken, after, stopped_for, came_back, stopped_in = incident
    jobs, tally = {job.name: job for job in before.jobs}, Counter()
    gangs = [jobs[name] for name in sorted(set(broken)) if oracle.is_guaranteed(before, jobs[name])]
    rest = before._replace(jobs=tuple(job for job in before.jobs if job.name not in broken))
    back = [gang for gang in gangs if gang.name in came_back]
    running = {job.name for job in after.jobs if all(job.nodes)}
    tally["back, then displaced as a borrower"] += sum(gang.name not in running for gang in back)
    for gang in gangs:
        possible = oracle.cheapest(rest, [gang], sure=False) is not None
        sure = oracle.cheapest(rest, [gang], sure=True) is not None
        room = "sure room" if sure else "possible room" if possible else "no room"
        if gang not in back and sure and back:
            room = "sure room" if has_room_now(gang, after) else "room, but none once the other gang was back"
            tally[ONE_OF_TWO] += oracle.cheapest(rest, gangs, sure=True) is not None
        tally[f"{room}: {'back' if gang in back else 'waits'}"] += 1
        tally[MISSED] += room == "sure room" and gang not in back
        if stopped_for.get(gang.name):
            # What is stopped for another job at the same time may be part of this one's room.
            then, theirs = (
                stopped_in.get(gang.name, rest),
                {*itertools.chain(*stopped_for.values())} - {*stopped_for[gang.name]},
            )
            states = then, then._replace(jobs=tuple(job for job in then.jobs if job.name not in theirs))
            had_room = any(oracle.cheapest(state, [gang], sure=False) is not None for state in states)
            tally[IN_VAIN] += gang not in back or not had_room
    least = oracle.cheapest(rest, back, sure=True) if back else None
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
