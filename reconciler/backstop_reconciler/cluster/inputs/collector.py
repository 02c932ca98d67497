"""Sorts objects of any kind into a snapshot. Unrelated ones are passed over."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from backstop_core import documents, names, pause, settings_file
from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_core.notices import Ref
from backstop_core.settings import Settings
from backstop_reconciler.cluster import snapshots, watches
from backstop_reconciler.cluster.inputs import coverage, job_workloads, kueue_config, normal, partial, validation
from backstop_reconciler.cluster.inputs.decoding import (
    NODE,
    POD,
    WORKLOAD,
    Found,
    decoded,
    decoder,
    keep,
    was_submitted,
)
from backstop_reconciler.cluster.inputs.unsubmitted import Unsubmitted
from backstop_reconciler.model import decode, dra, owners, stored
from backstop_reconciler.model.findings import Finding, Subject, Unmodelled
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import SCHEDULER_IMAGE, Owner
from backstop_reconciler.model.queueing import KUEUE, KUEUE_GROUP, Workload
from backstop_reconciler.model.wire import Wire
from backstop_reconciler.planning import scheduler_list
from backstop_reconciler.schedulers.base import Objects

NEEDS_SPEC = {"ClusterQueue", "LocalQueue", "Workload", "Pod"}
TOP_LEVEL = {"apiVersion", "kind", "metadata", "spec", "status"}
VOLCANO_JOBS = {(kind.api_version, kind.kind) for kind in scheduler_list.SCHEDULERS["volcano"].kinds}
KUEUE_CONFIG_KEY = "controller_manager_config.yaml"


class _Name(Wire, frozen=True):
    name: str
    namespace: str = ""


class _Listed(Wire, frozen=True):
    metadata: _Name


class Collector:
    def __init__(self, namespace: str) -> None:
        """`namespace` is that of the manifests which name none."""
        self._namespace, self.narrow = namespace, False
        self.leader: str | None = None
        self._stand_ins: dict[str, Json] = {}
        """By ClusterQueue: a Workload with the usage in its status."""
        self._topologies: dict[str, set[str]] = defaultdict(set)
        """The flavors that name each."""
        self.found: Found = defaultdict(dict)
        """As with kubectl apply, the last of two wins."""
        self._unsubmitted = Unsubmitted(self.found)
        self.places: dict[tuple[str, str], str] = {}
        self.settings: Settings | None = None
        self.pause: pause.Pause | None = None
        self.notes: list[Finding] = []
        self._owners: dict[str, Owner] = {}
        self._submitted: list[Ref] = []
        """Jobs that name a queue and have been to the API server."""
        self._namespaces: dict[str, dict[str, str]] = {}
        self._kueue_config: Any = None
        self._configurations: dict[str, list[Any]] = defaultdict(list)
        """By scheduler."""
        self._images: dict[str, str] = {}
        self.scheduler_namespace = ""
        self._state = stored.State(stored.VERSION)

    def add(self, item: Any, place: str) -> None:
        if isinstance(item, dict) and "kind" not in item:
            self._add_configuration(item, place)
        if not isinstance(item, dict) or not isinstance(kind := item.get("kind"), str):
            return
        api_version = str(item.get("apiVersion") or "")
        group = api_version.rpartition("/")[0]
        if (group, kind) == (f"config.{KUEUE_GROUP}", "Configuration"):
            self._kueue_config = item
            return
        if not api_version and decoder((KUEUE_GROUP, kind)):
            raise BackstopError(f"{place}: this {kind} has no apiVersion")
        name = normal.at(item, "metadata", "name") or normal.at(item, "metadata", "generateName")
        if not isinstance(name, str):
            if decoder((group, kind)):
                raise BackstopError(f"{place}: this {kind} has no metadata.name; has the file lost its indentation?")
            return
        if not normal.at(item, "metadata", "name"):
            item = {**item, "metadata": {**item["metadata"], "name": f"{name}{len(self._unsubmitted.later)}"}}
        item = normal.with_identity(item, self._namespace)
        template = item if kind == "Pod" and not was_submitted(item) else normal.at(item, "spec", "template")
        for container in normal.listed_at(template, "spec", "containers"):
            if SCHEDULER_IMAGE in (image := str(normal.at(container, "image"))):
                self._images[str(item["metadata"]["namespace"])] = image
        self._add_by_kind(api_version, name, item, place)

    def add_listed(self, api_version: str, kind: str, raw: bytes, place: str) -> None:
        """An object from the API server. The kinds that come in thousands need none of the checks of a manifest."""
        group_kind = api_version.rpartition("/")[0], kind
        with contextlib.suppress(ValueError, TypeError, OverflowError, IndexError):
            if group_kind in (NODE, POD, WORKLOAD) and (decode_kind := decoder(group_kind)):
                meta = msgspec.json.decode(raw, type=_Listed).metadata
                self.found[group_kind][meta.namespace, meta.name] = decode_kind(raw)
                return
            if group_kind == ("batch", "Job"):
                owner = owners.decode_owner(api_version, kind, raw)
                self._owners[owner.ref.uid] = owner
                return
        self.add({"apiVersion": api_version, "kind": kind, **msgspec.json.decode(raw)}, place)

    def _add_by_kind(self, api_version: str, name: str, item: Json, place: str) -> None:
        group, kind = api_version.rpartition("/")[0], item["kind"]
        if decode_kind := decoder((group, kind)):
            self._add_known(group, item, place, decode_kind)
            if kind == "Job":
                self._unsubmitted.volcano_jobs.append(item)
                self._add_owner(api_version, item, place)
        elif kind in ("PriorityClass", "WorkloadPriorityClass") and isinstance(item.get("value"), int):
            self._unsubmitted.priorities.add(item)
        elif (group, kind) == ("", "Namespace") and isinstance(
            labels := normal.at(item, "metadata", "labels") or {}, dict
        ):
            self._namespaces[name] = {"kubernetes.io/metadata.name": name, **labels}
        elif (group, kind) == ("", "ConfigMap"):
            self._add_configmap(item, place)
        else:
            self.notes += coverage.of_kind(group, item)
            if group:
                self._add_owner(api_version, item, place)

    def _add_known(self, group: str, item: Json, place: str, decode_kind: Callable[[bytes], Any]) -> None:
        kind, name = item["kind"], item["metadata"]["name"]
        spec = item.get("spec", {})
        if not isinstance(spec, dict) and (spec is not None or kind in NEEDS_SPEC):
            raise BackstopError(f"{place}: {kind} {name} has nothing under spec; has the file lost its indentation?")
        if group and (strays := sorted(map(str, item.keys() - TOP_LEVEL))):
            raise BackstopError(
                f"{place}: {kind} {name} has '{strays[0]}' at its top; has the file lost its indentation?"
            )
        self.notes += coverage.of_fields(item, place)
        if group == KUEUE_GROUP and kind != "Workload":
            item = self._checked(item, place)
        if kind == "Pod" and self._unsubmitted.takes_pod(item, place):
            return
        if (group, kind) == WORKLOAD:
            if normal.at(item, "spec", "priority") is None:
                self._unsubmitted.later.append((place, item))
                return
            item = normal.completed(item)
        keep(self.found, group, item, decoded(decode_kind, item, place))

    def _checked(self, item: Json, place: str) -> Json:
        """Notes what Kueue would refuse in one of its objects, and returns that in the form of v1beta2."""
        kind, name = item["kind"], item["metadata"]["name"]
        self.places[kind, name] = place
        for code, says, should_say in validation.mistakes(item):
            message = f"It says '{says}', which {item['apiVersion'].partition('/')[2]} drops or refuses ({place})"
            self.notes.append(Finding(code, f"{kind}/{name}", message, f"Write '{should_say}'"))
        if kind in normal.RENAMED and item["apiVersion"] != KUEUE:
            item = normal.upgraded(item)
        if not was_submitted(item):
            self.notes += (
                Finding("invalid-field", f"{kind}/{name}", f"{wrong}, so it is refused ({place})", fix)
                for wrong, fix in validation.refusals(item)
            )
        if kind == "ClusterQueue" and (stand_in := normal.workload_of_status(item)):
            self._stand_ins[name] = stand_in
        if topology := normal.at(item, "spec", "topologyName"):
            self._topologies[str(topology)].add(name)
        return item

    def _add_owner(self, api_version: str, item: Json, place: str) -> None:
        convert = functools.partial(owners.decode_owner, api_version, item["kind"])
        whole = owners.is_read_whole(api_version, item["kind"])
        try:
            owner = decoded(convert, item if whole else {"kind": item["kind"], "metadata": item["metadata"]}, place)
        except BackstopError:
            if whole:
                raise
            return
        self._owners[owner.ref.uid] = owner
        # A job that has been to the API server has its Workload there.
        templates = (item, normal.at(item, "spec", "template"), normal.at(item, "spec", "jobTemplate"))
        queued = any(normal.at(part, "metadata", "labels", normal.QUEUE_LABEL) for part in templates)
        if was_submitted(item) or (api_version, item["kind"]) in VOLCANO_JOBS:
            if queued and not normal.at(item, "status", "completionTime"):
                self._submitted.append(owner.ref)
            return
        for_volcano = normal.at(item, "spec", "template", "spec", "schedulerName") == "volcano"
        if job_workloads.is_judged(item) and not for_volcano and not item.get("status"):
            self._unsubmitted.later.append((place, item))
        elif for_volcano or queued:
            self._unsubmitted.other_jobs.append(owner.ref)

    def _add_configmap(self, item: Json, place: str) -> None:
        name, ours = item["metadata"]["name"], item["metadata"]["namespace"] == names.NAMESPACE
        if isinstance(text := normal.at(item, "data", KUEUE_CONFIG_KEY), str):
            self._kueue_config = next(iter(documents.parse(text, f"{place} (data.{KUEUE_CONFIG_KEY})")), None)
        elif name == settings_file.CONFIGMAP and isinstance(text := normal.at(item, "data", settings_file.KEY), str):
            try:
                self.settings = settings_file.parse(text, settings_file.KEY)
            except BackstopError as error:
                self.notes.append(Finding("bad-settings", f"ConfigMap/{name}", str(error), "Correct that line"))
        elif ours and name == pause.REF.name:
            self.pause = decoded(pause.decode, item, place)
        elif ours and name == stored.STATE_CONFIGMAP:
            self._state = decoded(decode.state, item, place)
        else:
            decoded(lambda raw: self._add_configuration(msgspec.json.decode(raw), place), item, place)

    def _add_configuration(self, item: Json, place: str) -> None:
        for name, scheduler in scheduler_list.SCHEDULERS.items():
            if found := scheduler.configuration(item, place):
                self._configurations[name].append(found)

    def owner_kinds(self) -> set[tuple[str, str]]:
        """The API version and kind of each owner that the jobs seen so far name."""
        refs = [owner for workload in self.found[WORKLOAD].values() for owner in workload.owners]
        refs += [pod.owner for pod in self.found[POD].values() if pod.owner and pod.may_be_a_job]
        refs += [owner.parent for owner in self._owners.values() if owner.parent]
        return {(ref.api_version, ref.kind) for ref in refs if "/" in ref.api_version}

    def uses_volumes(self) -> bool:
        jobs = [pod.placement for pod in self.found[POD].values() if pod.may_be_a_job]
        jobs += [pod_set.placement for workload in self.found[WORKLOAD].values() for pod_set in workload.pod_sets]
        return any(placement.rules.claims or placement.rules.scratch for placement in jobs)

    def _without_workloads(self) -> Iterator[Finding]:
        """Makes up for Workloads that the files lack. If none has quota, each queue's status tells what is in use."""
        if not self.found[WORKLOAD]:
            yield from map(partial.unjudged, self._submitted)
        if any(workload.queue for workload in self.found[WORKLOAD].values()):
            self._stand_ins = {}
        for name, item in self._stand_ins.items():
            keep(
                self.found,
                KUEUE_GROUP,
                item,
                decoded(scheduler_list.kinds()[WORKLOAD].decode, item, self.places["ClusterQueue", name]),
            )
            message = "No Workload is among the files, so the usage in its status counts as one job of priority 0"
            yield Finding("not-checked", f"Workloads of {name}", message, "Include them")

    def _missing_topologies(self) -> Iterator[Finding]:
        known = {topology.name for topology in self._all((KUEUE_GROUP, "Topology"))}
        for name in sorted(self._topologies.keys() - known):
            about = f"ResourceFlavor/{min(self._topologies[name])}"
            code, where = ("topology-missing", "does not exist") if known else ("not-checked", "is not among the files")
            message = f"Its Topology {name} {where}. Without it, its queues are inactive"
            yield Unmodelled(code, about, message, "Add it", scheduler="kueue")

    def _all(self, group_kind: tuple[str, str]) -> list[Any]:
        return list(self.found[group_kind].values())

    @property
    def has_queues(self) -> bool:
        return bool(self.found[KUEUE_GROUP, "ClusterQueue"])

    def _index(self, workloads: list[Workload], live: bool) -> Index:
        if not live:
            for ref in (ref for workload in workloads for ref in workload.owners if kind_of(ref).resumes):
                self._owners.setdefault(ref.uid, Owner(ref))
        index = Index(self._all(POD), workloads, self._owners.values())
        for name, kind in watches.OPTIONAL_KINDS.items():
            for item in self._all((kind.api_version.rpartition("/")[0], name)):
                kind.put(index)(None, item)
        index.devices.use_rules("", self._all((dra.GROUP, dra.RULE)))
        return index

    def subject(self, live: bool) -> Subject:
        unsubmitted, unqueued, notes = self._unsubmitted.submit_to_kueue(self._kueue_config)
        unjudged = coverage.of_configuration(self._kueue_config)
        notes += unjudged if live else (*self._missing_topologies(), *unjudged, *self._without_workloads())
        self._unsubmitted.submit_to_volcano()
        notes += self._unsubmitted.missing_classes()
        queues = kueue_config.queues(self._kueue_config, self._all((KUEUE_GROUP, "ClusterQueue")))
        workloads = kueue_config.workloads(self._kueue_config, self._all(WORKLOAD))
        index = self._index(workloads, live)
        local_queues, flavors = self._all((KUEUE_GROUP, "LocalQueue")), self._all((KUEUE_GROUP, "ResourceFlavor"))
        if not live and not local_queues:
            local_queues, more = partial.local_queues(queues, workloads)
            notes += more
        if not live and not flavors and (flavors := partial.flavors(queues)):
            message = "None is among the files, so each is taken to exist and to cover all nodes"
            notes.append(Finding("not-checked", "ResourceFlavor", message, "Include them"))
        completed = {"ClusterQueue": queues, "LocalQueue": local_queues, "ResourceFlavor": flavors}
        objects = {}
        for name, scheduler in scheduler_list.SCHEDULERS.items():
            own = {kind.kind: self._all(kind.group_kind) for kind in scheduler.kinds}
            own |= {"ConfigMap": self._configurations[name], **(completed if scheduler.group == KUEUE_GROUP else {})}
            objects[name] = Objects(own, self.scheduler_namespace, None, self._images)
        snapshot = snapshots.snapshot(self._all(NODE), index, self._state, objects, self._namespaces)
        return Subject(
            snapshot,
            live,
            notes=(*self.notes, *notes),
            unsubmitted=tuple(unsubmitted),
            unqueued=tuple(unqueued),
            stand_ins=frozenset(item["metadata"]["uid"] for item in self._stand_ins.values() if not live),
            narrow=self.narrow,
            leader=self.leader,
        )
