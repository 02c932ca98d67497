"""Who should come back after a fault, and at what cost, by brute force. It shares no code with the planner.

Two things are beyond anyone's control: whether pods that are already Pending take freed room first, and which nodes
they take. So there are two searches. Room is *sure* if stopping borrowers makes it however those pods land. It is
*possible* if stopping anything that the queue's policy allows makes it when they do not land at all.
"""

import functools
from collections import Counter
from typing import NamedTuple

from tests.generated.recipes import NODE_GPUS, Team


class Job(NamedTuple):
    """A job with quota, or one that a fault has just cost its quota."""

    name: str
    team: str
    priority: int
    age: tuple
    """Sorts the oldest first."""
    size: int
    nodes: tuple[str, ...]
    """One for each pod. "" is a pod with no node."""

    @property
    def gpus(self):
        return self.size * len(self.nodes)

    @property
    def gpus_in_use(self):
        return self.size * sum(map(bool, self.nodes))


class State(NamedTuple):
    teams: dict[str, Team]
    healthy: tuple[str, ...]
    jobs: tuple[Job, ...]


def is_guaranteed(state, job):
    left = state.teams[job.team].quota
    for peer in sorted((j for j in state.jobs if j.team == job.team), key=lambda j: (-j.priority, j.age)):
        if peer.name == job.name:
            return peer.gpus <= left
        left -= peer.gpus if peer.gpus <= left else 0
    raise AssertionError(f"{job.name} is not in the state")


def cheapest(state, gangs, sure):
    """The fewest GPUs in use that must be stopped so that all the gangs fit. None if no choice makes room.

    The gangs, and any other broken job, must not be in `state.jobs`.
    """
    used = Counter()
    for job in (*state.jobs, *gangs):
        used[job.team] += job.gpus
    over = {name: used[name] - team.quota for name, team in state.teams.items()}
    quota_short = sum(over.values())

    def allowed(gang, job):
        own, team = job.team == gang.team, state.teams[gang.team]
        policy = team.within if own else team.reclaim
        by_policy = policy == "Any" or (policy == "LowerPriority" and job.priority < gang.priority)
        return by_policy and (over[job.team] > 0 or (own and not sure))

    # For sure room, no gang may gain from a victim that only another gang's policy allows.
    candidates = [job for job in state.jobs if (all if sure else any)(allowed(gang, job) for gang in gangs)]
    candidates.sort(key=lambda job: -job.gpus)
    pods = tuple(sorted((gang.size for gang in gangs for _ in gang.nodes), reverse=True))

    def borrowed_to_the_last(stopped, job):
        """Jobs are tried largest first, so a team's first is the one to stop last."""
        sizes = [other.gpus for other in (*stopped, job) if other.team == job.team]
        return sum(sizes[1:]) < over[job.team] or (not sure and any(gang.team == job.team for gang in gangs))

    def has_room(stopped, mind_pending):
        free, pending = dict.fromkeys(state.healthy, NODE_GPUS), []
        for job in (job for job in state.jobs if job not in stopped):
            pending += [job.size] * job.nodes.count("")
            for node in filter(free.__contains__, job.nodes):
                free[node] -= job.size
        fits = _fits_whatever_lands(tuple(sorted(free.values())), tuple(sorted(pending)) * mind_pending, pods)
        return fits and sum(job.gpus for job in stopped) >= quota_short

    best = None

    def search(stopped, cost, rest):
        nonlocal best
        if best is not None and cost >= best:
            return
        if has_room(stopped, sure):
            best = cost
        elif has_room((*stopped, *rest), False):
            for index, job in enumerate(rest):
                if borrowed_to_the_last(stopped, job):
                    search((*stopped, job), cost + job.gpus_in_use, rest[index + 1 :])

    search((), 0, tuple(candidates))
    return best


def _after(free, size):
    """Each way to put one pod on a node."""
    return {tuple(sorted((*free[:at], left - size, *free[at + 1 :]))) for at, left in enumerate(free) if left >= size}


@functools.lru_cache(maxsize=100_000)
def _fits(free, pods):
    return not pods or (sum(pods) <= sum(free) and any(_fits(rest, pods[1:]) for rest in _after(free, pods[0])))


@functools.lru_cache(maxsize=100_000)
def _fits_whatever_lands(free, pending, pods):
    return _fits(free, pods) and all(
        _fits_whatever_lands(rest, pending[:at] + pending[at + 1 :], pods)
        for at, size in enumerate(pending)
        for rest in _after(free, size)
    )
