"""What the API server, Kueue's CRDs and its webhooks would refuse or drop in a manifest."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from backstop_core import quantity
from backstop_core.api import Json
from backstop_reconciler.cluster.inputs.normal import RENAMED, at, listed_at
from backstop_reconciler.model.queueing import KUEUE

Refusal = tuple[str, str]
"""What is wrong, and the fix."""

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", re.ASCII)
EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
MAX_GROUPS, MAX_IN_GROUP, MAX_IN_FLAVOR = 16, 64, 8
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


def refusals(item: Json) -> Iterator[Refusal]:
    """`item` is in the form of v1beta2."""
    kind, spec = item["kind"], item.get("spec")
    references = (at(spec, key) for key in ("cohortName", "parentName", "clusterQueue", "topologyName"))
    yield from _names((item["metadata"]["name"], *filter(None, references)))
    if (_amount(at(spec, "fairSharing", "weight")) or 0) < 0:
        yield "Its fairSharing.weight is negative", "Make it 0 or more"
    if kind in ("ClusterQueue", "Cohort"):
        yield from _groups(spec, kind)
    if kind == "ClusterQueue":
        yield from _policies(spec)
    if kind == "ResourceFlavor":
        yield from _flavor(spec)


def _amount(value: Any) -> Fraction | None:
    try:
        return None if value is None else quantity.exact(str(value))
    except ValueError:
        return None  # The decoder names what is no quantity.


def _names(found: Iterable[object]) -> Iterator[Refusal]:
    for name in map(str, found):
        if len(name) > 253 or not _NAME.fullmatch(name):
            yield f"{name[:80]!r} is no valid name", "Use lower-case letters, digits, '-' and '.'"


def _is_key(key: object) -> bool:
    """Whether this is a valid key of a label, or name of a resource."""
    prefix, slash, name = str(key).rpartition("/")
    return bool(name and _VALUE.fullmatch(name) and (not slash or _NAME.fullmatch(prefix)))


def _labels(labels: Any, place: str) -> Iterator[Refusal]:
    if not isinstance(labels, dict):
        return
    for key, value in labels.items():
        if not (_is_key(key) and _VALUE.fullmatch(str(value))):
            yield f"{place} has '{key}: {value}', which is no valid label", "Use letters, digits, '-', '_' and '.'"


def _repeated(what: str, names: Iterable[str]) -> Iterator[Refusal]:
    for name in (name for name, count in Counter(names).items() if count > 1):
        yield f"It names the {what} {name} twice in resourceGroups", "Keep it in one group, once"


def _groups(spec: Any, kind: str) -> Iterator[Refusal]:
    groups = listed_at(spec, "resourceGroups")
    resources = [str(name) for group in groups for name in listed_at(group, "coveredResources")]
    flavors = [flavor for group in groups for flavor in listed_at(group, "flavors")]
    sizes = [len(listed_at(group, key)) for group in groups for key in ("coveredResources", "flavors")]
    if len(groups) > MAX_GROUPS or not all(0 < size <= MAX_IN_GROUP for size in sizes):
        limits = f"at most {MAX_GROUPS} groups, each with 1 to {MAX_IN_GROUP} coveredResources and flavors"
        yield "Its resourceGroups are too many, too large or empty", f"Give {limits}"
    yield from _repeated("resource", resources)
    yield from _repeated("flavor", (str(at(flavor, "name")) for flavor in flavors))
    yield from _names(at(flavor, "name") for flavor in flavors)
    for name in (name for name in resources if not _is_key(name)):
        yield f"{name[:80]!r} is no valid resource name", "Write it as pods do, such as nvidia.com/gpu"
    for quota in (quota for flavor in flavors for quota in listed_at(flavor, "resources")):
        yield from _quota(quota, kind, bool(at(spec, "cohortName") or at(spec, "parentName")))


def _quota(quota: Any, kind: str, has_parent: bool) -> Iterator[Refusal]:
    name, amounts = (
        at(quota, "name"),
        {k: _amount(at(quota, k)) for k in ("nominalQuota", "borrowingLimit", "lendingLimit")},
    )
    if at(quota, "nominalQuota") is None:
        yield f"{name} has no nominalQuota", "Add it, even if it is 0"
    for key, amount in amounts.items():
        if amount is not None and amount < 0:
            yield f"The {key} of {name} is negative", "Make it 0 or more"
        elif amount is not None and key != "nominalQuota" and not has_parent:
            yield f"{name} has a {key}, but this {kind} is in no cohort", f"Remove the {key}, or join a cohort"
    if kind == "ClusterQueue" and (amounts["lendingLimit"] or 0) > (amounts["nominalQuota"] or 0):
        yield f"The lendingLimit of {name} is above its nominalQuota", "Lend no more than it owns"


def _policies(spec: Any) -> Iterator[Refusal]:
    reclaims = at(spec, "preemption", "reclaimWithinCohort") or "Never"
    if reclaims == "Never" and (at(spec, "preemption", "borrowWithinCohort", "policy") or "Never") != "Never":
        yield "borrowWithinCohort preempts, but reclaimWithinCohort is Never", "Let it reclaim too, or neither"
    when = [at(spec, "flavorFungibility", "whenCanBorrow"), at(spec, "flavorFungibility", "whenCanPreempt")]
    if at(spec, "flavorFungibility", "preference") and [when[0], when[1] or "TryNextFlavor"] != ["TryNextFlavor"] * 2:
        yield (
            "flavorFungibility has a preference",
            "Set whenCanBorrow and whenCanPreempt to TryNextFlavor, or remove it",
        )
    flavors = [
        at(flavor, "name") for group in listed_at(spec, "resourceGroups") for flavor in listed_at(group, "flavors")
    ]
    for check in listed_at(spec, "admissionChecksStrategy", "admissionChecks"):
        for name in (name for name in listed_at(check, "onFlavors") if name not in flavors):
            yield f"onFlavors names {name}, which is not one of its flavors", "Name one of its flavors"
    yield from _labels(at(spec, "namespaceSelector", "matchLabels"), "Its namespaceSelector")
    for rule in listed_at(spec, "namespaceSelector", "matchExpressions"):
        needs_values = {"In": True, "NotIn": True, "Exists": False, "DoesNotExist": False}.get(
            str(at(rule, "operator"))
        )
        are_labels = all(_VALUE.fullmatch(str(value)) for value in listed_at(rule, "values"))
        if needs_values != bool(at(rule, "values")) or not (are_labels and _is_key(at(rule, "key") or "")):
            fix = "Use In or NotIn with values, or Exists or DoesNotExist with none"
            yield f"Its namespaceSelector has a wrong rule for {at(rule, 'key')}", fix


def _flavor(spec: Any) -> Iterator[Refusal]:
    labels, taints, tolerations = (
        at(spec, "nodeLabels") or {},
        listed_at(spec, "nodeTaints"),
        listed_at(spec, "tolerations"),
    )
    yield from _labels(labels, "nodeLabels")
    if max(len(labels) if isinstance(labels, dict) else 0, len(taints), len(tolerations)) > MAX_IN_FLAVOR:
        yield "It has too many nodeLabels, nodeTaints or tolerations", f"Give at most {MAX_IN_FLAVOR} of each"
    if at(spec, "topologyName") and not labels:
        yield "It has a topologyName and no nodeLabels", "Add at least one"
    for rule in (*taints, *tolerations):
        if isinstance(key := at(rule, "key"), str) and key:
            yield from _labels({key: at(rule, "value") or ""}, "A taint or toleration")
    if len({(str(at(taint, "key")), str(at(taint, "effect"))) for taint in taints}) < len(taints):
        yield "Two nodeTaints have the same key and effect", "Remove one"
    for taint in taints:
        if at(taint, "effect") not in EFFECTS or not _is_key(at(taint, "key") or ""):
            yield f"The taint {at(taint, 'key')} has a wrong key or effect", f"Use {' or '.join(EFFECTS)}"
    yield from _tolerations(tolerations)


def _tolerations(tolerations: list[Any]) -> Iterator[Refusal]:
    for rule in tolerations:
        operator, effect = "Equal" if at(rule, "operator") is None else at(rule, "operator"), at(rule, "effect")
        matches = not at(rule, "value") if operator == "Exists" else operator == "Equal" and at(rule, "key")
        timed = at(rule, "tolerationSeconds") is None or effect == "NoExecute"
        if not (matches and timed and (not effect or effect in EFFECTS)):
            fix = "Use Equal with a key, or Exists with no value. Only NoExecute takes tolerationSeconds"
            yield f"The toleration for {at(rule, 'key') or 'all keys'} is not valid", fix


def mistakes(item: Json) -> Iterator[Mistake]:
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
