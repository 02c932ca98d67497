"""Lists what the commands need from a live cluster. Nothing is written."""

import json
from collections.abc import Collection
from urllib.parse import quote

from backstop_core import names, pause
from backstop_core.api import collection_path
from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import pages
from backstop_reconciler.cluster import discovery, election, statuses, watches
from backstop_reconciler.cluster.cache import CONFIGMAPS, MAX_OWNER_KINDS
from backstop_reconciler.cluster.inputs.collector import Collector
from backstop_reconciler.cluster.inputs.decoding import POD, WORKLOAD
from backstop_reconciler.model import dra, incidents
from backstop_reconciler.model.findings import Finding, Forbidden
from backstop_reconciler.model.queueing import KUEUE_GROUP
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.schedulers.base import Scheduler

VOLCANO_GROUP = SCHEDULERS["volcano"].group
KUEUE_CONFIG = "/api/v1/namespaces/kueue-system/configmaps"
CLOCK_SLACK = 5
"""Seconds by which the leader's clock may differ from the API server's."""
LIMITS = ("/api/v1/resourcequotas", "/api/v1/limitranges")
PAUSE = "", f"configmaps:{pause.REF.name}", names.NAMESPACE, "watch"
RIGHTS = {
    "agent": [
        ("", "nodes", "", "patch"),
        ("", "nodes/status", "", "patch"),
        ("", "events", "default", "create"),
        PAUSE,
    ],
    "reconciler": [
        PAUSE,
        ("", "nodes", "", "watch"),
        ("", "nodes", "", "patch"),
        ("", "pods", "", "watch"),
        ("", "pods/status", "", "patch"),
        ("", "pods", "", "patch"),
        ("", "pods", "", "delete"),
        ("", "persistentvolumeclaims", "", "watch"),
        ("", "persistentvolumes", "", "watch"),
        ("policy", "poddisruptionbudgets", "", "watch"),
        (dra.GROUP, "resourceslices", "", "watch"),
        (dra.GROUP, "deviceclasses", "", "watch"),
        ("apps", "daemonsets", "", "watch"),
        ("batch", "jobs", "", "watch"),
        ("", "pods", names.NAMESPACE, "create"),
        ("", "configmaps", names.NAMESPACE, "create"),
        ("authentication.k8s.io", "tokenreviews", "", "create"),
        (incidents.GROUP, "gpuincidents", "", "create"),
        (incidents.GROUP, "gpujobincidents", "", "patch"),
        (VOLCANO_GROUP, "podgroups", "", "watch"),
        (KUEUE_GROUP, "clusterqueues", "", "watch"),
        (KUEUE_GROUP, "workloads", "", "patch"),
        (KUEUE_GROUP, "workloads", names.NAMESPACE, "create"),
        (KUEUE_GROUP, "workloads/status", names.NAMESPACE, "patch"),
        (KUEUE_GROUP, "localqueues", names.NAMESPACE, "create"),
    ],
}
WITH_KUEUE = {"reconciler": [("", "pods/eviction", "", "create")]}


class Reader:
    def __init__(self, kube: Kube, volcano_namespace: str = "volcano-system", namespace: str = "") -> None:
        """With a `namespace`, what may not be listed in all of them is listed in that one."""
        self._namespace = namespace
        self.kube, self.collector, self._volcano_namespace = kube, Collector("default"), volcano_namespace
        self.groups: dict[str, list[str]] = {}

    async def read(self, pods: bool = True, jobs: bool = True) -> Collector:
        self.groups = await discovery.groups(self.kube)
        self.collector.narrow |= not await self._list("/api/v1/nodes", optional=pods) and bool(self._namespace)
        await self._list(CONFIGMAPS, optional=True)
        for scheduler in SCHEDULERS.values():
            # Jobs that are known only through their pods are of no use without them.
            if scheduler.group in self.groups and not scheduler.job_of_pod:
                await self._list_kinds(scheduler, jobs)
        if pods:
            await self.read_pods()
        return self.collector

    async def read_own_state(self, node: str) -> None:
        """One Node, and our settings and state if they may be read."""
        self.collector.add(await self.kube.get(f"/api/v1/nodes/{quote(node, safe='')}"), "/api/v1/nodes")
        await self._list(CONFIGMAPS, optional=True)

    async def read_pods(self) -> None:
        """With all that is needed only together with them."""
        for scheduler in SCHEDULERS.values():
            if scheduler.group in self.groups and scheduler.job_of_pod:
                await self._list_kinds(scheduler)
        await self._list("/api/v1/pods", optional=True)
        await self._list("/api/v1/namespaces", optional=True, quiet=True)
        is_needed = {
            "v1": self.collector.uses_volumes(),
            "apps/v1": False,
            dra.API: any(pod.device_claims or pod.extended_claim for pod in self.collector.found[POD].values()),
        }
        for name, kind in watches.OPTIONAL_KINDS.items():
            path = collection_path(kind.api_version, name)
            await self._list(path, optional=True, quiet=not is_needed.get(kind.api_version, True))
        for version in self.groups.get(dra.GROUP, ()):
            await self._list(collection_path(f"{dra.GROUP}/{version}", dra.RULE), optional=True, quiet=True)
        await self._list(KUEUE_CONFIG, optional=True, quiet=True)
        await self._list_owners()

    async def read_limits(self) -> None:
        for path in LIMITS:
            await self._list(path, optional=True, quiet=True)

    async def _list_kinds(self, scheduler: Scheduler, jobs: bool = True) -> None:
        # The doctor also judges a Kueue that is too old for the reconciler.
        served = scheduler.api_version.partition("/")[2] in self.groups[scheduler.group]
        for kind in scheduler.kinds:
            if kind.is_configuration:
                await self._list(collection_path("v1", kind.kind, self._volcano_namespace), optional=True, quiet=True)
            elif jobs or not (kind.as_job or (scheduler.group, kind.kind) == WORKLOAD):
                version = kind.api_version if served else f"{scheduler.group}/v1beta1"
                whole = await self._list(collection_path(version, kind.kind), optional=not kind.required)
                self.collector.narrow |= not whole and (kind.required or bool(kind.as_job))

    async def _list(self, path: str, optional: bool, quiet: bool = False) -> bool:
        """Returns whether nothing was forbidden."""
        try:
            await self._take(path)
        except ApiError as error:
            if error.status not in (403, 404) or not (optional or (self._namespace and error.status == 403)):
                raise
            if error.status == 404:
                return True
            where = " in other namespaces" if await self._take_own(path) else ""
            if not quiet:
                message = f"You may not list {path}{where}, so what depends on it was not checked"
                self.collector.notes.append(Forbidden("not-checked", path, message))
            return False
        return True

    async def _take_own(self, path: str) -> bool:
        if not self._namespace or "/namespaces" in path:
            return False
        root, _, plural = path.rpartition("/")
        with statuses.ignoring(403, 404):
            await self._take(f"{root}/namespaces/{quote(self._namespace, safe='')}/{plural}")
            return True
        return False

    async def _take(self, path: str) -> None:
        async for page in pages(self.kube, path):
            for raw in page.items or ():
                self.collector.add_listed(page.api_version, page.kind.removesuffix("List"), bytes(raw), path)

    async def _list_owners(self) -> None:
        done: set[tuple[str, str]] = set()
        while (kinds := self.collector.owner_kinds() - done) and len(done) < MAX_OWNER_KINDS:
            done |= kinds
            for api_version, kind in sorted(kinds):
                if plural := await discovery.plural(self.kube, api_version, kind):
                    await self._list(f"/apis/{api_version}/{plural}", optional=True)

    async def check_leader(self, now: float) -> None:
        try:
            lease = await self.kube.get(election.LEASE)
        except ApiError as error:
            if error.status == 403:
                message = "You may not read our Lease, so it is not known whether a reconciler leads"
                self.collector.notes.append(Forbidden("not-checked", "Lease", message))
                return
            if error.status != 404:
                raise
            lease = {}
        self.collector.leader = election.holder(lease, now - (self.kube.clock_ahead or 0) - CLOCK_SLACK)
        if not self.collector.leader:
            message = "No reconciler holds the Lease, so no job would be recovered"
            fix = f"See why with: kubectl --namespace {names.NAMESPACE} describe pods"
            self.collector.notes.append(Finding("reconciler-missing", f"Lease/{names.RECONCILER}", message, fix))

    async def check_rights(self) -> None:
        """Asks the API server what our service accounts may do. A review stores nothing."""
        for service, rights in RIGHTS.items():
            account = f"gpu-backstop-{service}"
            try:
                needed = [right for right in rights if not right[0] or right[0] in self.groups]
                if KUEUE_GROUP in self.groups:
                    needed += WITH_KUEUE.get(service, ())
                lacking = await self._lacking(account, needed)
            except ApiError:
                message = "You may not create SubjectAccessReviews, so our permissions were not checked"
                self.collector.notes.append(
                    Finding("not-checked", "permissions", message, "Run it as an administrator")
                )
                return
            if lacking:
                message = f"It may not {', '.join(lacking)}"
                fix = "Install gpu-backstop, or apply its RBAC again"
                self.collector.notes.append(Finding("permission-missing", f"ServiceAccount/{account}", message, fix))

    async def _lacking(self, account: str, rights: Collection[tuple[str, str, str, str]]) -> list[str]:
        lacking = []
        for group, name, namespace, verb in rights:
            resource, _, object_name = name.partition(":")
            resource, _, part = resource.partition("/")
            asked = {
                "group": group,
                "resource": resource,
                "subresource": part,
                "namespace": namespace,
                "verb": verb,
                "name": object_name,
            }
            spec = {"user": f"system:serviceaccount:{names.NAMESPACE}:{account}", "resourceAttributes": asked}
            reply = await self.kube.request(
                "POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec}
            )
            if not json.loads(reply)["status"]["allowed"]:
                lacking.append(f"{verb} {name}")
        return lacking

    def require_scheduler(self) -> None:
        if self.groups.keys().isdisjoint(scheduler.group for scheduler in SCHEDULERS.values()):
            raise BackstopError("this cluster has neither Kueue nor Volcano")
