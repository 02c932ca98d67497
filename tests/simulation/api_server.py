"""Objects as JSON, changed by real requests and read back through the product's decoders."""

import functools

import msgspec

from backstop_core import names
from backstop_core.api import APPLY, STRATEGIC
from backstop_reconciler.cluster import snapshots
from backstop_reconciler.model import decode
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.owners import decode_owner
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.schedulers.base import Objects
from tests.support.stub_kube import merged

KUEUE_KINDS = {kind.kind: kind.decode for kind in SCHEDULERS["kueue"].kinds}
DECODERS = KUEUE_KINDS | {
    "Node": decode.node,
    "Pod": decode.pod,
    "Job": functools.partial(decode_owner, "batch/v1", "Job"),
    "PersistentVolume": decode.volume,
    "PersistentVolumeClaim": decode.claim,
    "PodDisruptionBudget": decode.budget,
    "Namespace": decode.metadata,
    "ConfigMap": decode.state,
}
UNTRACK = "$deleteFromPrimitiveList/finalizers"


class Conflict(Exception):
    """The API server would answer 409 or 404."""


def _key(namespace, kind, name):
    """Objects are kept by name, and only our LocalQueues have the names of others."""
    return f"ours {name}" if (namespace, kind) == (names.NAMESPACE, "LocalQueue") else name


class ApiServer:
    """An object's UID is its name, after its kind if that is Job. `values` has each object as the planner sees it."""

    def __init__(self):
        self.json = {kind: {} for kind in DECODERS}
        self.values = {kind: {} for kind in DECODERS}
        self._index, self._version = Index(), 0
        around = self._index.surroundings
        self._watches = {
            "Pod": self._index.put_pod,
            "Workload": self._index.put_workload,
            "Job": self._index.put_owner,
            "PersistentVolume": around.put_volume,
            "PersistentVolumeClaim": around.put_claim,
            "PodDisruptionBudget": around.put_budget,
        }

    def put(self, item):
        kind, name = item["kind"], _key(item["metadata"].get("namespace"), item["kind"], item["metadata"]["name"])
        self._version += 1
        identity = {"uid": f"Job {name}" if kind == "Job" else name, "resourceVersion": str(self._version)}
        self.json[kind][name] = item = {**item, "metadata": item["metadata"] | identity}
        old, new = self.values[kind].get(name), DECODERS[kind](msgspec.json.encode(item))
        self.values[kind][name] = new
        if kind in self._watches:
            self._watches[kind](old, new)

    def patch(self, kind, name, patch, merges_conditions=True):
        old = self.json[kind][name]
        new = merged(old, patch)
        if merges_conditions and "conditions" in patch.get("status", {}):
            both = (*old.get("status", {}).get("conditions", ()), *patch["status"]["conditions"])
            new["status"]["conditions"] = list({condition["type"]: condition for condition in both}.values())
        self.put(new)

    def delete(self, kind, name):
        del self.json[kind][name]
        old = self.values[kind].pop(name)
        if kind in self._watches:
            self._watches[kind](old, None)

    def check(self, write):
        """Refuses what the real server would: a second create, and a write to an object that has changed or gone."""
        found = self.json[write.about.kind].get(_key(write.about.namespace, write.about.kind, write.about.name))
        if bool(found) == (write.method == "POST" and not write.subresource):
            raise Conflict(write.path)
        version = write.body.get("metadata", {}).get("resourceVersion")
        if version and version != found["metadata"]["resourceVersion"]:
            raise Conflict(write.path)

    def send(self, write):
        kind, body = write.about.kind, write.body
        name = _key(write.about.namespace, kind, write.about.name)
        if write.method == "POST":
            self.put(body)
        elif write.method == "DELETE":
            self.delete(kind, name)
        elif UNTRACK in body.get("metadata", {}):
            self.patch(kind, name, {"metadata": {"finalizers": None}})
        else:
            self.patch(kind, name, body, merges_conditions=write.content_type in (APPLY, STRATEGIC))

    def snapshot(self):
        return snapshots.snapshot(
            self.values["Node"].values(),
            self._index,
            next(iter(self.values["ConfigMap"].values()), None),
            {"kueue": Objects({kind: self.values[kind].values() for kind in KUEUE_KINDS})},
            {name: namespace.labels for name, namespace in self.values["Namespace"].items()},
        )
