"""Who should come back after a fault, and at what cost, by brute force. It shares no code with the planner.

Two things are beyond anyone's control: whether pods that are already Pending take freed room first, and which nodes
they take. So there are two searches. Room is *sure* if stopping borrowers makes it however those pods land. It is
*possible* if stopping anything that the queue's policy allows makes it when they do not land at all.
Likewise for a gang whose pods must be near each other: room is sure only if it is there wherever the first pod lands.
"""

import functools
from collections import Counter
from typing import NamedTuple

from tests.simulation.recipes import NODE_GPUS, Rule, Team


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
    rule: Rule = Rule()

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
    zones: dict[str, str] = {}
    """By node, in the order of their numbers, failed ones too. It is needed only if a job has a rule."""
    observed: frozenset[str] = frozenset()
    withheld: frozenset[str] = frozenset()
    """The healthy nodes that offer one GPU fewer."""
    spared: frozenset[str] = frozenset()
    """The jobs that sure room must do without."""

    def gpus_of(self, node):
        return NODE_GPUS - (node in self.withheld)

    def may_park(self, job):
        """Kueue may preempt the others all the same."""
        return not (self.teams[job.team].ignored or job.name in self.spared) and self.observed.isdisjoint(job.nodes)

    def is_acted_on(self, job, node):
        """Of a fault on this node under this job."""
        return not self.teams[job.team].ignored and node not in self.observed


class Kind(NamedTuple):
    """All that matters of a pod when it is placed."""

    job: str
    team: str
    size: int
    rule: Rule


class Place(NamedTuple):
    zone: str
    healthy: bool
    free: int
    pods: tuple[Kind, ...]
    """Those that a rule may be about."""
    volumes: tuple[str, ...]
    """The jobs whose volume it can use."""


def kind_of(job):
    return Kind(job.name if job.rule.kind else "", job.team, job.size, job.rule)


def layout(state, coming=()):
    """By node. `coming` has the jobs that are to be placed and are not in the state."""
    everyone = (*state.jobs, *coming)
    shunned, found = {job.rule.team for job in everyone}, {}
    for number, (name, zone) in enumerate((state.zones or dict.fromkeys(state.healthy, "")).items()):
        here = [job for job in state.jobs for node in job.nodes if node == name]
        pods = tuple(sorted(kind_of(job) for job in here if job.rule.kind or job.team in shunned))
        volumes = tuple(job.name for job in everyone if number in job.rule.nodes)
        found[name] = Place(
            zone, name in state.healthy, state.gpus_of(name) - sum(job.size for job in here), pods, volumes
        )
    return found


def may_land(places, at, pod):
    """Whether the scheduler may put the pod on places[at]."""
    here, rule = places[at], pod.rule
    if not here.healthy or here.free < pod.size:
        return False

    def domain(index, by):
        return index if by == "host" else places[index].zone

    for index, other in ((index, other) for index, place in enumerate(places) for other in place.pods):
        for one, two in ((pod, other), (other, pod)):
            objects = one.rule.team == two.team or (one.rule.kind == "apart" and one.job == two.job)
            if objects and domain(index, one.rule.by) == domain(at, one.rule.by):
                return False
    if rule.kind == "volume":
        return pod.job in here.volumes
    own = Counter()
    for index, place in enumerate(places):
        if place.healthy or rule.kind != "spread over healthy nodes":
            own[domain(index, rule.by)] += place.pods.count(pod)
    if rule.kind == "near":
        return bool(own[domain(at, rule.by)] or not own.total())
    return not rule.kind.startswith("spread") or own[domain(at, rule.by)] == min(own.values())


def open_nodes(state, job):
    """Where one more pod of the job may land."""
    found = layout(state)
    return [name for at, name in enumerate(found) if may_land(tuple(found.values()), at, kind_of(job))]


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
        return by_policy and (state.may_park(job) or not sure) and (over[job.team] > 0 or (own and not sure))

    # For sure room, no gang may gain from a victim that only another gang's policy allows.
    candidates = [job for job in state.jobs if (all if sure else any)(allowed(gang, job) for gang in gangs)]
    candidates.sort(key=lambda job: -job.gpus)
    pods = tuple(sorted((gang.size for gang in gangs for _ in gang.nodes), reverse=True))

    def borrowed_to_the_last(stopped, job):
        """Jobs are tried largest first, so a team's first is the one to stop last."""
        sizes = [other.gpus for other in (*stopped, job) if other.team == job.team]
        return sum(sizes[1:]) < over[job.team] or (not sure and any(gang.team == job.team for gang in gangs))

    ruled = any(job.rule.kind for job in (*state.jobs, *gangs))

    def has_room_by_rules(stopped, surely):
        rest = state._replace(jobs=tuple(job for job in state.jobs if job not in stopped))
        pending = tuple(sorted(kind_of(job) for job in rest.jobs for node in job.nodes if not node))
        wanted = tuple(kind_of(gang) for gang in sorted(gangs, key=lambda gang: -gang.size) for _ in gang.nodes)
        return _seats_whatever_lands(tuple(sorted(layout(rest, gangs).values())), pending * surely, wanted, surely)

    def has_room(stopped, mind_pending):
        if ruled:
            return sum(job.gpus for job in stopped) >= quota_short and has_room_by_rules(stopped, mind_pending)
        free, pending = {node: state.gpus_of(node) for node in state.healthy}, []
        for job in (job for job in state.jobs if job not in stopped):
            pending += [job.size] * job.nodes.count("")
            for node in filter(free.__contains__, job.nodes):
                free[node] -= job.size
        seats = _fits_whatever_lands(tuple(sorted(free.values())), tuple(sorted(pending)) * mind_pending, pods)
        return seats and sum(job.gpus for job in stopped) >= quota_short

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
def fits(free, pods):
    return not pods or (sum(pods) <= sum(free) and any(fits(rest, pods[1:]) for rest in _after(free, pods[0])))


@functools.lru_cache(maxsize=100_000)
def _fits_whatever_lands(free, pending, pods):
    return fits(free, pods) and all(
        _fits_whatever_lands(rest, pending[:at] + pending[at + 1 :], pods)
        for at, size in enumerate(pending)
        for rest in _after(free, size)
    )


def _landings(places, pod):
    """As `_after`, with rules."""
    spots = [(at, place) for at, place in enumerate(places) if may_land(places, at, pod)]
    taken = ((at, p._replace(free=p.free - pod.size, pods=tuple(sorted((*p.pods, pod))))) for at, p in spots)
    return {tuple(sorted((*places[:at], place, *places[at + 1 :]))) for at, place in taken}


@functools.lru_cache(maxsize=100_000)
def _seats(places, pods, surely):
    if not pods:
        return True
    if sum(pod.size for pod in pods) > sum(place.free for place in places if place.healthy):
        return False
    landings, every = _landings(places, pods[0]), surely and pods[0].rule.kind == "near"
    return bool(landings) and (all if every else any)(_seats(after, pods[1:], surely) for after in landings)


@functools.lru_cache(maxsize=100_000)
def _seats_whatever_lands(places, pending, pods, surely):
    return _seats(places, pods, surely) and all(
        _seats_whatever_lands(after, pending[:at] + pending[at + 1 :], pods, surely)
        for at, pod in enumerate(pending)
        if pod not in pending[:at]
        for after in _landings(places, pod)
    )
