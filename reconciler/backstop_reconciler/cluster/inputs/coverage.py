"""What bears on admission and is not judged. The doctor lists it, so that silence means that all was checked."""

import difflib
import functools
from collections.abc import Iterator
from typing import Any

from backstop_core.api import Json
from backstop_core.text import listed
from backstop_reconciler.cluster.inputs.job_workloads import Made
from backstop_reconciler.cluster.inputs.normal import at, listed_at
from backstop_reconciler.model.findings import Finding, Unmodelled
from backstop_reconciler.model.job_kinds import JOB_KINDS
from backstop_reconciler.planning import scheduler_list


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
    waitForPodsReady=_keys("enable timeout recoveryTimeout requeuingStrategy"),
    resources=_keys("excludeResourcePrefixes", transformations=_keys("input strategy outputs")),
)
"""The fields of Kueue's own configuration that are judged, or that have no bearing."""
LIMITING_KINDS = {
    "ResourceQuota": "It can refuse the pods of a job that was admitted",
    "LimitRange": "It can add to what pods ask for, or refuse them",
    "RuntimeClass": "It can add overhead and a nodeSelector to pods",
}
OTHER_KINDS = {
    *(("", kind) for kind in ("Node", "Pod", "Namespace", "ResourceQuota", "LimitRange")),
    ("scheduling.k8s.io", "PriorityClass"),
    ("kueue.x-k8s.io", "WorkloadPriorityClass"),
}
NO_CLASS = "It is not among the files, so it counts as 0"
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
        message, scheduler = (
            f"Not judged: {listed(unknown, 8)} ({place})",
            "volcano" if item["kind"] == "Queue" else "kueue",
        )
        yield Unmodelled("not-checked", about, message, "Check it yourself", scheduler=scheduler)


def of_configuration(config: Any) -> Iterator[Finding]:
    if others := [path for path, _ in _others(config, CONFIGURATION) if at(config, *path.split("."))]:
        message = f"These settings of Kueue are not judged: {listed(others, 12)}"
        fix = "Check yourself whether they change a forecast"
        yield Unmodelled("not-checked", "Configuration", message, fix, scheduler="kueue")


def of_job(item: Json, made: Made, config: Any, place: str) -> Iterator[Finding]:
    """For the manifest of a job that is in one of Kueue's queues."""
    about = f"{item['kind']}/{item['metadata']['namespace']}/{item['metadata']['name']}"
    doubts, frameworks = [], listed_at(config, "integrations", "frameworks")
    if frameworks and made.framework not in frameworks:
        message = f"Kueue's integrations.frameworks lacks {made.framework}, so Kueue may not manage it ({place})"
        doubts.append((about, message, "Add it"))
    if made.doubts:
        message = f"Not judged: {listed(dict.fromkeys(made.doubts))} ({place})"
        doubts.append((about, message, "Submit it, and include its Workload"))
    if made.missing_class:
        doubts.append((made.missing_class, f"{NO_CLASS}. Kueue admits no job whose class does not exist", "Include it"))
    for meta in (workload["metadata"] for workload in made.workloads):
        name = f"{meta['namespace']}/{meta['name']}"
        yield from (Unmodelled("not-checked", *doubt, scheduler="kueue", workload=name) for doubt in doubts)


def of_kind(group: str, item: Json) -> Iterator[Finding]:
    """For an object of a kind that is not read."""
    kind, why = item["kind"], LIMITING_KINDS.get(item["kind"]) if group in ("", "node.k8s.io") else None
    if meant := _meant_kind(group, kind):
        about, message = f"{kind}/{item['metadata']['name']}", f"There is no kind {kind}, so the API server refuses it"
        yield Finding("invalid-field", about, message, f"Write 'kind: {meant}'")
    elif why and not group:
        message, namespace = f"This kind is not judged. {why}", item["metadata"]["namespace"]
        yield Unmodelled("not-checked", kind, message, "Check it yourself", namespace=namespace)
    elif why or group.endswith(SCHEDULING_GROUPS):
        yield Finding("not-checked", kind, f"This kind is not judged. {why or ''}".strip(), "Check it yourself")


@functools.lru_cache(maxsize=1024)
def _meant_kind(group: str, kind: str) -> str:
    known = {*scheduler_list.kinds(), *OTHER_KINDS, *((its.group, name) for name, its in JOB_KINDS.items() if its.pods)}
    if (group, kind) in known:
        return ""
    names = {name.lower(): name for its_group, name in known if its_group == group}
    # Kubeflow's kinds differ from each other by little, so only Kueue's and Volcano's are taken for slips.
    cutoff = 0.85 if group.endswith(SCHEDULING_GROUPS) else 1
    return "".join(names[name] for name in difflib.get_close_matches(kind.lower(), names, n=1, cutoff=cutoff))
