"""What bears on admission and is not judged. The doctor lists it, so that silence means that all was checked."""

import difflib
from collections.abc import Iterator
from typing import Any

from backstop_core.api import Json
from backstop_core.text import listed
from backstop_reconciler.cluster.inputs.normal import at, listed_at
from backstop_reconciler.model.findings import Finding


def _keys(words: str, **below: Any) -> Json:
    """A key that leads to None is judged whole."""
    return dict.fromkeys(words.split()) | below


_GROUPS = _keys(
    "coveredResources", flavors=_keys("name", resources=_keys("name nominalQuota borrowingLimit lendingLimit"))
)
_SHARE = _keys("weight")
JUDGED: dict[str, Json] = {
    "ClusterQueue": _keys(
        "cohort cohortName queueingStrategy stopPolicy admissionChecks",
        namespaceSelector=_keys("matchLabels", matchExpressions=_keys("key operator values")),
        resourceGroups=_GROUPS,
        preemption=_keys(
            "reclaimWithinCohort withinClusterQueue", borrowWithinCohort=_keys("policy maxPriorityThreshold")
        ),
        flavorFungibility=_keys("whenCanBorrow whenCanPreempt preference"),
        admissionChecksStrategy=_keys("", admissionChecks=_keys("name onFlavors")),
        admissionScope=_keys("admissionMode"),
        fairSharing=_SHARE,
    ),
    "Cohort": _keys("parent parentName", resourceGroups=_GROUPS, fairSharing=_SHARE),
    "LocalQueue": _keys("clusterQueue stopPolicy", fairSharing=_SHARE),
    "ResourceFlavor": _keys(
        "nodeLabels topologyName",
        nodeTaints=_keys("key value effect timeAdded"),
        tolerations=_keys("key operator value effect tolerationSeconds"),
    ),
    "Queue": _keys("deserved guarantee capability reclaimable weight priority parent dequeueStrategy"),
}
"""The fields of each kind's spec."""
CONFIGURATION = _keys(
    "apiVersion kind metadata namespace health metrics webhook leaderElection controller clientConnection "
    "internalCertManagement objectRetentionPolicies pprofBindAddress tls visibilityServer",
    integrations=_keys("frameworks externalFrameworks labelKeysToCopy"),
    fairSharing=_keys("enable"),
    resources=_keys("excludeResourcePrefixes", transformations=_keys("input strategy outputs")),
)
"""The fields of Kueue's own configuration that are judged, or that have no bearing."""
LIMITING_KINDS = {
    "ResourceQuota": "It can refuse the pods of a job that was admitted",
    "LimitRange": "It can add to what pods ask for, or refuse them",
    "RuntimeClass": "It can add overhead and a nodeSelector to pods",
}
SCHEDULING_GROUPS = ("kueue.x-k8s.io", "volcano.sh")


def _others(value: Any, known: Json | None, path: str = "") -> Iterator[tuple[str, str]]:
    """Each unknown key's path, with the known key that it nearly is."""
    if not known:
        return
    entries = value if isinstance(value, list) else [value]
    for key, below in (field for entry in entries if isinstance(entry, dict) for field in entry.items()):
        if key in known:
            yield from _others(below, known[key], f"{path}{key}.")
        elif below is not None:
            yield f"{path}{key}", "".join(difflib.get_close_matches(str(key), known, n=1, cutoff=0.8))


def of_fields(item: Json, place: str) -> Iterator[Finding]:
    about = f"{item['kind']}/{item['metadata']['name']}"
    others = dict(_others(item.get("spec"), JUDGED.get(item["kind"])))
    for path, near in others.items():
        if near and item["kind"] != "Queue":
            message = f"It says '{path.rpartition('.')[2]}', which the API server drops or refuses ({place})"
            yield Finding("invalid-field", about, message, f"Write '{near}'")
    if unknown := [f"spec.{path}" for path, near in others.items() if not near or item["kind"] == "Queue"]:
        yield Finding("not-checked", about, f"Not judged: {listed(unknown, 8)} ({place})", "Check it yourself")


def of_configuration(config: Any) -> Iterator[Finding]:
    if others := [path for path, _ in _others(config, CONFIGURATION) if at(config, *path.split("."))]:
        message = f"These settings of Kueue are not judged: {listed(others, 12)}"
        yield Finding("not-checked", "Configuration", message, "Check yourself whether they change a forecast")


def of_job(item: Json, config: Any, place: str) -> Iterator[Finding]:
    """For the manifest of a Job or a Pod that names a queue."""
    about = f"{item['kind']}/{item['metadata']['namespace']}/{item['metadata']['name']}"
    frameworks, needed = (
        listed_at(config, "integrations", "frameworks"),
        "pod" if item["kind"] == "Pod" else "batch/job",
    )
    if frameworks and needed not in frameworks:
        message = f"Kueue's integrations.frameworks lacks {needed}, so the forecast for it may not apply ({place})"
        yield Finding("not-checked", about, message, "Add it")
    notes = (at(item, "metadata", "annotations"), at(item, "spec", "template", "metadata", "annotations"))
    if ours := [
        key for found in notes if isinstance(found, dict) for key in map(str, found) if key.startswith("kueue.")
    ]:
        yield Finding(
            "not-checked", about, f"Not judged: {listed(ours)} ({place})", "Submit it, and include its Workload"
        )


def of_kind(group: str, kind: str) -> Iterator[Finding]:
    """For an object of a kind that is not read."""
    why = LIMITING_KINDS.get(kind) if group in ("", "node.k8s.io") else None
    if why or group.endswith(SCHEDULING_GROUPS):
        yield Finding("not-checked", kind, f"This kind is not judged. {why or ''}".strip(), "Check it yourself")
