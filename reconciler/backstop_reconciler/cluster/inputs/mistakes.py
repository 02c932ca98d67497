"""Values in a queue's manifest that the API server would refuse or drop."""

from collections.abc import Iterator

from backstop_core.api import Json
from backstop_reconciler.cluster.inputs.normal import RENAMED, at, listed_at
from backstop_reconciler.model.queueing import KUEUE

FUNGIBILITY = ("MayStopSearch", "TryNextFlavor", "Borrow", "Preempt")
CHOICES = {
    ("preemption", "reclaimWithinCohort"): ("Never", "LowerPriority", "Any"),
    ("preemption", "withinClusterQueue"): ("Never", "LowerPriority", "LowerOrNewerEqualPriority"),
    ("preemption", "borrowWithinCohort", "policy"): ("Never", "LowerPriority"),
    ("flavorFungibility", "whenCanBorrow"): FUNGIBILITY,
    ("flavorFungibility", "whenCanPreempt"): FUNGIBILITY,
    ("queueingStrategy",): ("BestEffortFIFO", "StrictFIFO"),
    ("stopPolicy",): ("None", "Hold", "HoldAndDrain"),
    ("flavorFungibility", "preference"): ("BorrowingOverPreemption", "PreemptionOverBorrowing"),
    ("admissionScope", "admissionMode"): ("UsageBasedAdmissionFairSharing", "NoAdmissionFairSharing"),
}

Mistake = tuple[str, str, str]
"""The finding's code, what the manifest says, and what it should say."""


def find(item: Json) -> Iterator[Mistake]:
    spec = item.get("spec")
    if item["kind"] in RENAMED:
        yield from _of_other_version(item)
    for path, choices in CHOICES.items():
        if (value := at(spec, *path)) and value not in choices:
            yield "invalid-field", f"{path[-1]}: {value}", f"{path[-1]}: {' or '.join(choices[:3])}"
    for group in listed_at(spec, "resourceGroups"):
        covered = list(map(str, listed_at(group, "coveredResources")))
        for flavor in listed_at(group, "flavors"):
            named = [str(at(resource, "name")) for resource in listed_at(flavor, "resources")]
            if sorted(named) != sorted(covered):
                says, should_say = (f"coveredResources: [{', '.join(found)}]" for found in (covered, named))
                yield "invalid-field", says, should_say


def _of_other_version(item: Json) -> Iterator[Mistake]:
    wrong, right = RENAMED[item["kind"]]
    if item["apiVersion"] != KUEUE:
        if item["kind"] != "ClusterQueue":
            return
        wrong, right = right, wrong
    if (name := at(item, "spec", wrong)) and not at(item, "spec", right):
        yield "cohort-field-ignored", f"spec.{wrong}: {name}", f"spec.{right}: {name}"
    if item["apiVersion"] == KUEUE:
        if at(item, "spec", "admissionChecks"):
            yield "invalid-field", "spec.admissionChecks", "spec.admissionChecksStrategy.admissionChecks"
        for key in ("whenCanBorrow", "whenCanPreempt"):
            if (value := at(item, "spec", "flavorFungibility", key)) in ("Borrow", "Preempt"):
                yield "old-field-value", f"{key}: {value}", f"{key}: MayStopSearch"
