"""Fields of a ClusterQueue or Cohort that the API server would refuse or drop."""

import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple

from backstop_core.api import Json
from backstop_reconciler.cluster.inputs.normal import RENAMED, at, listed_at
from backstop_reconciler.model import KUEUE

FUNGIBILITY = ("MayStopSearch", "TryNextFlavor", "Borrow", "Preempt")
CHOICES = {
    ("preemption", "reclaimWithinCohort"): ("Never", "LowerPriority", "Any"),
    ("preemption", "withinClusterQueue"): ("Never", "LowerPriority", "LowerOrNewerEqualPriority"),
    ("preemption", "borrowWithinCohort", "policy"): ("Never", "LowerPriority"),
    ("flavorFungibility", "whenCanBorrow"): FUNGIBILITY,
    ("flavorFungibility", "whenCanPreempt"): FUNGIBILITY,
    ("queueingStrategy",): ("BestEffortFIFO", "StrictFIFO"),
    ("stopPolicy",): ("None", "Hold", "HoldAndDrain"),
}
KEYS = frozenset(
    {key for path in CHOICES for key in path}
    | {key for pair in RENAMED.values() for key in pair}
    | {"resourceGroups", "coveredResources", "flavors", "resources", "namespaceSelector"}
    | {"nominalQuota", "borrowingLimit", "lendingLimit"}
)
"""Those that bear on reclaim. Only near misses are mistakes: a later Kueue may have other keys."""


class Mistake(NamedTuple):
    code: str
    says: str
    should_say: str


def find(item: Json) -> Iterator[Mistake]:
    spec = item.get("spec")
    yield from _of_other_version(item)
    yield from _misspelt(spec)
    for path, choices in CHOICES.items():
        if (value := at(spec, *path)) and value not in choices:
            yield Mistake("invalid-field", f"{path[-1]}: {value}", f"{path[-1]}: {' or '.join(choices[:3])}")
    for group in listed_at(spec, "resourceGroups"):
        covered = sorted(map(str, listed_at(group, "coveredResources")))
        for flavor in listed_at(group, "flavors"):
            named = sorted(str(at(resource, "name")) for resource in listed_at(flavor, "resources"))
            if named != covered:
                says, should_say = (f"coveredResources: [{', '.join(found)}]" for found in (covered, named))
                yield Mistake("invalid-field", says, should_say)


def _of_other_version(item: Json) -> Iterator[Mistake]:
    wrong, right = RENAMED[item["kind"]]
    if item["apiVersion"] != KUEUE:
        if item["kind"] != "ClusterQueue":
            return
        wrong, right = right, wrong
    if (name := at(item, "spec", wrong)) and not at(item, "spec", right):
        yield Mistake("cohort-field-ignored", f"spec.{wrong}: {name}", f"spec.{right}: {name}")
    for key in ("whenCanBorrow", "whenCanPreempt") if item["apiVersion"] == KUEUE else ():
        if (value := at(item, "spec", "flavorFungibility", key)) in ("Borrow", "Preempt"):
            yield Mistake("old-field-value", f"{key}: {value}", f"{key}: MayStopSearch")


def _misspelt(value: Any) -> Iterator[Mistake]:
    if isinstance(value, list):
        for item in value:
            yield from _misspelt(item)
    for key in map(str, value) if isinstance(value, dict) else ():
        if key not in KEYS:
            for near in difflib.get_close_matches(key, KEYS, n=1, cutoff=0.9):
                yield Mistake("invalid-field", key, near)
        elif key != "namespaceSelector":
            yield from _misspelt(value[key])
