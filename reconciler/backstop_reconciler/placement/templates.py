"""The pods that would be made from a pod set's template.

Controllers add labels and claims that the template lacks. The job's present and former pods show them. For a job
with neither, the labels of the common kinds follow from its owner.
"""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from backstop_reconciler.model.index import Index
from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import NO_RULES, Pod, Rules
from backstop_reconciler.model.labels import Labels
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.surroundings import POD_SET_LABEL
from backstop_reconciler.placement import matching
from backstop_reconciler.placement.shapes import Shape

ADDED_TO_JOBS = ("batch.kubernetes.io/", "kueue.x-k8s.io/")
Kind = tuple[int, Labels, Rules, str]
"""Pods that no rule can tell apart: how many they are, their labels and rules, and what about them is not known."""


class Templates:
    def __init__(self, index: Index) -> None:
        self._index, self._around = index, index.surroundings
        self._kinds: dict[tuple[str, str], list[Kind]] = {}
        self._ruled: dict[str, bool] = {}

    @functools.cached_property
    def _tested_by_others(self) -> set[str]:
        return {key for term in self._around.anti_affinity_terms() for key in term.tested}

    def has_rules(self, shape: Shape) -> bool:
        if shape.placement.rules != NO_RULES:
            return bool(shape.namespace)
        if not (shape.pod_set and (job := shape.job)):
            return False
        if job.uid not in self._ruled:
            rules = any(pod.placement.rules is not NO_RULES for pod in self._pods(job))
            self._ruled[job.uid] = rules or any(kind_of(owner).serves for owner in job.owners)
        return self._ruled[job.uid]

    def resolve(self, shape: Shape) -> Iterator[Shape]:
        """Yields a shape for each kind of pod that a rule can tell apart, with its volumes looked up."""
        if not (shape.pod_set and shape.job):
            yield self._with_volumes(shape)
            return
        if (key := (shape.job.uid, shape.pod_set)) not in self._kinds:
            self._kinds[key] = self._kinds_of(shape.job, shape)
        left, kinds = shape.count, self._kinds[key]
        for number, (count, labels, rules, unknown) in enumerate(kinds, 1):
            if count := left if number == len(kinds) else min(count, left):
                left -= count
                placement = dataclasses.replace(
                    shape.placement, rules=rules, unknown=shape.placement.unknown or unknown
                )
                yield self._with_volumes(Shape(count, shape.requests, placement, shape.namespace, labels, shape.job))

    def alike(self, pods: Sequence[Pod], tested: Collection[str]) -> Iterator[tuple[list[Pod], Labels]]:
        """Sorts pods by the labels that rules test. Each lot comes with the labels that all its pods have."""
        if len(pods) == 1:
            yield list(pods), pods[0].labels
            return
        keys, lots = [*self._tested_by_others, *tested], dict[object, list[Pod]]()
        for pod in pods:
            lots.setdefault(tuple(map(pod.labels.get, keys)), []).append(pod)
        for lot in lots.values():
            yield lot, _common({pod.labels for pod in lot})

    def _pods(self, job: Workload) -> list[Pod]:
        """The job's present and former pods, the most telling first."""
        now = sorted(self._index.pods_of[job.uid], key=lambda pod: pod.state not in ("live", "gated"))
        names = {pod.name for pod in now}
        return [*now, *(pod for pod in self._around.former.get(job.uid, {}).values() if pod.name not in names)]

    def _kinds_of(self, job: Workload, shape: Shape) -> list[Kind]:
        rules, known = shape.placement.rules, {**shape.labels, **_implied(job, shape.pod_set)}
        size = next(max(p.count, p.admitted_count or 0) for p in job.pod_sets if p.name == shape.pod_set)
        pods = [pod for pod in self._pods(job) if len(job.pod_sets) == 1 or _is_of(pod, shape)][: max(size, 1)]
        tested = {key for p in job.pod_sets for peers in p.placement.rules.peers for key in peers.tested}
        if not pods:
            return [(size, Labels(known), rules, self._unseen(job, tested - known.keys()))]
        kinds = self._kinds_among(pods, rules, known, tested)
        if len(pods) < size and len(kinds) > 1:
            unknown = "labels or claims that differ by pod, and not all its pods have been seen"
            kinds.append(
                (size - len(pods), _common([kind[1] for kind in kinds]), kinds[0][2]._replace(claims=()), unknown)
            )
        return kinds

    def _kinds_among(
        self, pods: Sequence[Pod], rules: Rules, known: Mapping[str, str], tested: Collection[str]
    ) -> list[Kind]:
        """Sorts the pods that have been seen. `rules` and the labels in `known` are those of their template."""
        unknown = ""
        if any(len(pod.placement.rules.peers) > len(rules.peers) for pod in pods):
            unknown = "a rule about other pods that was added after the job was queued"
        if any(pod.node and self._around.scratch_roams(pod) for pod in pods):
            rules = rules._replace(scratch=())
        return [
            (count, Labels({**known, **labels}), rules._replace(claims=claims or rules.claims), unknown)
            for lot, labels in self.alike(pods, tested)
            for claims, count in Counter(pod.placement.rules.claims for pod in lot).items()
        ]

    def _unseen(self, job: Workload, missing: Collection[str]) -> str:
        """What only its pods could show. `missing` has the tested labels that they are not known to have."""
        kinds = {owner.kind for owner in job.owners}
        if doubtful := [key for key in sorted(missing) if kinds - {"Job"} or (kinds and key.startswith(ADDED_TO_JOBS))]:
            return f"a rule about the label {doubtful[0]}, which its controller may add"
        claims = self._around.claims.get(job.ref.namespace, {})
        for owner in (owner for owner in job.owners if kind_of(owner).serves):
            if not self._around.reads_claims:
                return f"claims that its {owner.kind} may add, which cannot be read"
            for name in filter(re.compile(rf".+-{re.escape(owner.name)}(-\d+)+").fullmatch, claims):
                if not (volume := self._around.volumes.get(claims[name].volume)) or volume.is_tied:
                    return f"claims such as {name}, which its {owner.kind} adds to pods that have not been seen"
        return ""

    def _with_volumes(self, shape: Shape) -> Shape:
        placement, around = shape.placement, self._around
        rules, tied, doubts = placement.rules, list(placement.volumes), [placement.unknown]
        if rules == NO_RULES or not shape.namespace:
            return shape
        for name in rules.claims:
            if not (claim := around.claim(shape.namespace, name)):
                doubts.append(f"the claim {name}, which is missing or cannot be read")
            elif not claim.volume:
                doubts.append(f"the claim {name}, which is not bound")
            elif not (volume := around.volumes.get(claim.volume)):
                doubts.append(f"the volume {claim.volume} (claim {name}), which is missing or cannot be read")
            elif volume.is_tied:
                tied.append((name, volume))
        doubts += [f"the ephemeral volume {name}, which perhaps only some nodes can make" for name in rules.scratch]
        by_labels = any(r.key != matching.NAMESPACE_NAME for p in rules.peers for r in p.namespace_selector or ())
        if by_labels and not around.namespaces:
            doubts.append("a rule about the labels of namespaces, which cannot be read")
        if rules.topology and (rules.peers or tied):
            doubts.append("a required topology, for which Kueue picks nodes with no regard to other pods or to volumes")
        unknown, rules = next(filter(None, doubts), ""), rules._replace(claims=(), scratch=())
        return shape.placed(dataclasses.replace(placement, unknown=unknown, rules=rules, volumes=tuple(tied)))


def _common(many: Iterable[Labels]) -> Labels:
    first, *rest = many
    return Labels({k: v for k, v in first.items() if all(other.get(k) == v for other in rest)}) if rest else first


def _is_of(pod: Pod, shape: Shape) -> bool:
    name = pod.labels.get(POD_SET_LABEL)
    return name == shape.pod_set if name else pod.requests == shape.requests


def _implied(job: Workload, pod_set: str) -> Mapping[str, str]:
    """The labels that Kueue and the job's controller give every pod of a pod set."""
    found = {POD_SET_LABEL: pod_set}
    for owner in job.owners[:1]:
        if owner.kind == "Job":
            for prefix in ("", "batch.kubernetes.io/"):
                found |= {f"{prefix}job-name": owner.name, f"{prefix}controller-uid": owner.uid}
        elif owner.kind == "JobSet":
            names = {"jobset-name": owner.name, "jobset-uid": owner.uid, "replicatedjob-name": pod_set}
            found |= {f"jobset.sigs.k8s.io/{key}": value for key, value in names.items()}
        elif owner.api_version.startswith("kubeflow.org/"):
            found["training.kubeflow.org/job-name"] = owner.name
        elif owner.kind == "RayCluster":
            found["ray.io/cluster"] = owner.name
    return found
