"""One-line builders for snapshots. Objects go through the real decoders."""

import dataclasses
import itertools
import json
from collections import Counter

from msgspec.structs import replace

from backstop_core import faults, names, repair_labels, repairs
from backstop_core import stored as core_stored
from backstop_core.faults import Fault, HealthRecord, Holder
from backstop_core.notices import Ref
from backstop_core.settings import Settings
from backstop_core.text import timestamp
from backstop_reconciler.model import actions, decode, stored
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Node, NodeCondition, Owner, Pod, Taint
from backstop_reconciler.model.labels import Labels
from backstop_reconciler.model.maintenance import Request
from backstop_reconciler.model.owners import decode_owner
from backstop_reconciler.model.queueing import HOLD_PRIORITY, KUEUE, FlavorResource, Workload
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.planning import planner
from backstop_reconciler.recovery import planned_moves
from backstop_reconciler.schedulers.base import Objects
from backstop_reconciler.schedulers.kueue import decode as kueue
from backstop_reconciler.schedulers.kueue import decode_queues, projection
from backstop_reconciler.schedulers.kueue.quota import scheduling
from backstop_reconciler.schedulers.kueue.view import View
from backstop_sandbox import objects

GPU = "nvidia.com/gpu"
NOW = 1_000_000.0
DEVICE = "0000:3b:00"


def raw(item, **metadata):
    meta = {"uid": item["metadata"]["name"], **item["metadata"], **metadata}
    return json.dumps({**item, "metadata": meta}).encode()


KINDS = {
    "queues": "ClusterQueue",
    "cohorts": "Cohort",
    "local_queues": "LocalQueue",
    "flavors": "ResourceFlavor",
    "checks": "AdmissionCheck",
    "topologies": "Topology",
}


def kueue_part(**found):
    return planner.SCHEDULERS["kueue"].assemble(Objects({KINDS[name]: found.get(name, ()) for name in KINDS}), Index())


def snapshot_of(items):
    """From Kueue's objects as JSON."""

    def of(kind, convert):
        return [convert(raw(item)) for item in items if item["kind"] == kind]

    part = kueue_part(
        queues=of("ClusterQueue", decode_queues.queue),
        cohorts=of("Cohort", decode_queues.queue),
        local_queues=of("LocalQueue", decode_queues.local_queue),
        flavors=of("ResourceFlavor", decode_queues.flavor),
        topologies=of("Topology", decode_queues.topology),
    )
    return Snapshot(index=Index(workloads=of("Workload", kueue.workload)), parts={"kueue": part})


def verdict(snapshot, name):
    view = View(snapshot, Settings(), NOW)
    claimant = next(w for w in view.workloads.values() if w.ref.name == name)
    ledger = projection.ledger(view, projection.leavers(view), holds=[hold for hold in view.holds if hold.running])
    return scheduling.forecast(ledger, claimant, view.queue_of(claimant), view.flavors)


class Told(dict):
    """A dict that tells an index of every change, as a watch does."""

    def __init__(self, put):
        self._put = put

    def __setitem__(self, key, value):
        self._put(self.get(key), value)
        super().__setitem__(key, value)

    def __delitem__(self, key):
        self._put(self.pop(key), None)


class Cluster:
    """A snapshot that can be edited, and that takes the planner's writes as an API server would."""

    def __init__(self, *items, nodes=4, **settings):
        self.snapshot = snapshot_of([objects.flavor(), *items])
        self.settings, self.now = Settings.model_validate(settings), NOW
        self.nodes, self.index = {}, self.snapshot.index
        self.pods, self.workloads = Told(self.index.put_pod), Told(self.index.put_workload)
        self.owners = Told(self.index.put_owner)
        self.deleted, self.state, self.notices = [], self.snapshot.state, []
        for index in range(nodes):
            self.node(f"n{index}")

    @property
    def kueue(self):
        return self.snapshot.parts["kueue"]

    def edit_kueue(self, **changes):
        topologies = [(flavor.topology, flavor.levels) for flavor in self.kueue.flavors]
        part = kueue_part(**vars(self.kueue) | changes, topologies=topologies)
        self.snapshot = dataclasses.replace(self.snapshot, parts={"kueue": part})

    def node(self, name, gpus=8, **changes):
        size = {GPU: gpus, "cpu": 64_000, "pods": 110}
        new = Node(name, name, {"pool": "gpu", "kubernetes.io/hostname": name}, size, size)
        self.nodes[name] = dataclasses.replace(self.nodes.get(name, new), **changes)

    def relabel(self, name, changes):
        if changes:
            self.node(name, labels={key: value for key, value in (self.nodes[name].labels | changes).items() if value})

    def job(self, name, queue, on, gpus=8, priority=0, age=100, kind="Job", flavor="gpu", pod=None, **changes):
        """A Workload with a pod on each node of `on`; "" is an unbound pod, and a number means pending."""
        spec = objects.pod_spec(gpus, **(pod or {}))
        count = on if isinstance(on, int) else len(on)
        item = {"metadata": {"name": name, "namespace": "default"}, "spec": {"queueName": queue, "priority": priority}}
        item["spec"]["podSets"] = [{"name": "main", "count": count, "template": {"spec": spec}}]
        owner = self.owner(kind, name) if kind else None
        owners = (owner,) if owner else ()
        made = dataclasses.replace(kueue.workload(raw(item)), created=self.now - age, owners=owners, seen_by_kueue=True)
        self.workloads[name] = made
        if not isinstance(on, int):
            self.admit(name, on, flavor, self.now - age)
        self.edit(name, **changes)

    def owner(self, kind, name, parent=None, **changes):
        ref = Ref("example/v1", kind, "default", name, f"{kind} {name}")
        self.owners[ref.uid] = Owner(ref, parent, **changes)
        return ref

    def admit(self, name, on, flavor="gpu", at=None):
        workload, at = self.workloads[name], at or self.now
        [pod_set] = workload.pod_sets
        pod_set = dataclasses.replace(pod_set, flavors=dict.fromkeys(pod_set.charge, flavor), admitted_count=len(on))
        usage = {FlavorResource(flavor, resource): n * len(on) for resource, n in pod_set.charge.items()}
        changes = {"pod_sets": (pod_set,), "usage": usage, "reserved_at": at, "admitted": True, "evicted_at": None}
        changes["preempted_for"] = ""
        self.edit(name, queue=workload.local_queue, **changes)
        for index, node in enumerate(on):
            pod = Pod("default", f"{name}-{index}", f"{name}-{index}@{at}", pod_set.requests, node, at, at)
            self.pods[pod.name] = dataclasses.replace(
                pod,
                owner=next(iter(workload.owners), None),
                workload=name,
                placement=pod_set.placement,
                unschedulable_since=None if node else at,
            )

    def edit(self, name, **changes):
        before = self.workloads[name]
        self.workloads[name] = dataclasses.replace(before, **{"version": f"{before.version}+", **changes})

    def edit_pod(self, name, **changes):
        self.pods[name] = dataclasses.replace(self.pods[name], **changes)

    def fail(self, node, *pods, fenced=True, certain=True, named=True, **fault):
        found = Fault(
            **{
                "device": DEVICE,
                "kind": "gpu",
                "severity": "failed",
                "reason": "GpuLost",
                "message": "lost",
                "since": self.now,
                **fault,
            }
        )
        # An agent stamps a holder with when it first saw that pod, which is soon after the pod was made.
        seen = {pod: self.pods[pod].created + 1 if pod in self.pods else self.now for pod in pods}
        holders = {found.device: tuple(Holder(f"default/{p}", at, certain) for p, at in seen.items())} if named else {}
        record = HealthRecord(faults.VERSION, faults=(found,), holders=holders)
        self.node(node, record=record, taints=(Taint(names.TAINT, "gpu"),) if fenced else ())

    def maintain(self, *nodes, by=""):
        """Asks for maintenance, and lets the time pass in which more nodes could follow."""
        for node in nodes:
            self.node(node, request=Request("fan swap", by and timestamp(self.now + by)))
        self.step()
        self.now += planned_moves.SETTLING_SECONDS

    def repair(self, node):
        self.node(node, record=None, taints=())

    def take(self):
        self.index.settle()
        return dataclasses.replace(
            self.snapshot, nodes=list(self.nodes.values()), deleted_nodes=self.deleted, state=self.state
        )

    def plan(self):
        return planner.plan(self.take(), self.settings, self.now)

    def step(self, after=0):
        self.now += after
        plan = self.plan()
        self.notices += plan.notices
        for action in itertools.chain(plan.actions, *plan.labelling):
            self.apply(action)
        return plan

    def apply(self, action):
        match action:
            case actions.SaveState(state):
                self.state = core_stored.read(core_stored.write(state), stored.State)
            case actions.AddHold(name, hold, queue):
                assert name not in self.workloads
                if all(known.name != queue.name for known in self.kueue.queues):
                    self.edit_kueue(queues=[*self.kueue.queues, queue])
                ref = Ref(KUEUE, "Workload", names.NAMESPACE, name, name)
                self.workloads[name] = Workload(
                    ref, priority=HOLD_PRIORITY, created=self.now, queue=hold.queue, usage=hold.usage, hold=hold
                )
            case actions.AdmitHold(workload):
                self.edit(workload.uid, queue=workload.hold.queue)
            case actions.ShrinkHold(workload, to):
                usage = dict.fromkeys(workload.hold.usage, to)
                self.edit(workload.uid, hold=dataclasses.replace(workload.hold, usage=usage), usage=usage)
            case actions.NameNodes(workload, nodes):
                self.edit(workload.uid, hold=dataclasses.replace(workload.hold, nodes=nodes))
            case actions.LabelFence(node):
                self.relabel(node.name, {names.FENCED_LABEL: "true" if node.fenced else None})
            case actions.SetMaintenance(node, record, notices=notices):
                is_ours = node.maintenance and node.maintenance.has_cordon
                self.node(node.name, maintenance=record, cordoned=bool(record) or (node.cordoned and not is_ours))
                self.notices += notices
            case actions.SetClients(node, are_off):
                self.relabel(
                    node.name, (repair_labels.clients_off if are_off else repair_labels.clients_back)(node.labels)
                )
            case actions.SetRepair(node, record, notices=notices):
                self.relabel(node.name, repair_labels.for_cloud(node.labels, node.repair, record))
                self.node(node.name, repair=record and repairs.decode_repair(core_stored.write(record)))
                self.notices += notices
            case actions.AskForRepair(node, reason):
                asked = NodeCondition(names.REPAIR_CONDITION, str(bool(reason)), reason)
                self.node(node.name, conditions=(asked,))
            case actions.Verify(ref, node):
                owner = dataclasses.replace(ref, uid=ref.name)
                self.pods[ref.name] = Pod(ref.namespace, ref.name, ref.name, {}, node, owner=owner)
            case actions.Delete(ref) if ref.kind == "Job":
                del self.pods[ref.name]
            case actions.Delete(ref) if ref.kind == "Workload":
                del self.workloads[ref.uid]
            case actions.Delete(ref):
                queues = [queue for queue in self.kueue.queues if queue.name != ref.name]
                self.edit_kueue(queues=queues)
            case actions.MarkPod(pod):
                self.edit_pod(pod.name, disruption_target=True)
            case actions.ReportFaults(node, found, fence, notices=notices):
                own = node.record.faults[: len(node.record.faults) - len(node.reported)] if node.record else ()
                record = replace(node.record or HealthRecord(faults.VERSION), faults=(*own, *found))
                kept = node.taints if faults.fence_for(record.faults) else ()
                theirs = tuple(taint for taint in node.taints if taint.key != names.TAINT)
                taints = (*theirs, Taint(names.TAINT, fence)) if fence else kept or theirs
                self.node(node.name, record=record, reported=found, taints=taints)
                self.notices += notices
            case actions.EvictPod(pod):
                assert self.pods[pod.name].uid == pod.uid
                self.edit_pod(pod.name, state="terminating", disruption_target=True)
            case actions.AbandonPod(pod, notices=notices):
                self.edit_pod(pod.name, state="failed", is_forced=True)
                self.notices += notices
            case actions.Evict(workload, message):
                assert self.workloads[workload.uid].running
                self.edit(workload.uid, evicted_at=self.now, our_eviction=message)
            case actions.Wake(workload):
                self.edit(workload.uid, not_requeued=False, version=workload.version)
            case actions.Advance(workload, recovery, active, notices=notices):
                assert self.workloads[workload.uid].version == workload.version, "the resourceVersion would conflict"
                recovery = core_stored.read(core_stored.write(recovery), stored.Recovery)
                self.edit(
                    workload.uid,
                    recovery=recovery,
                    active=self.workloads[workload.uid].active if active is None else active,
                )
                self.notices += notices
            case _:
                raise AssertionError(f"the test's cluster cannot apply {action}")

    def evict(self, name, release=True, by=""):
        """Kueue's part. `by` is the job for which it preempts."""
        before = self.workloads[name]
        ours = before.our_eviction if before.active and before.evicted_at is not None else ""
        self.edit(name, evicted_at=self.now, our_eviction=ours, preempted_for=by)
        if release:
            pod_sets = tuple(
                dataclasses.replace(p, flavors={}, admitted_count=None) for p in self.workloads[name].pod_sets
            )
            self.edit(name, queue="", usage={}, admitted=False, pod_sets=pod_sets)
            for key in [key for key, pod in self.pods.items() if pod.workload == name]:
                del self.pods[key]

    def evict_stopped(self):
        for name in self.stopped:
            if self.workloads[name].queue:
                self.evict(name)

    def succeed(self, name, node):
        """Its controller's part: a new pod takes the place of one that was evicted. "" is no node yet."""
        old, at = self.pods[name], self.now
        del self.pods[name]
        new = {
            "uid": f"{name}@{at}+",
            "node": node,
            "state": "live",
            "created": at,
            "bound_at": at,
            "disruption_target": False,
        }
        self.pods[name] = dataclasses.replace(old, **new, unschedulable_since=None if node else at)

    def budget(self, *jobs, at_least, allowed=None, **spec):
        """A PodDisruptionBudget over these jobs' pods."""
        name, pods = "+".join(jobs), [pod for pod in self.pods.values() if pod.workload in jobs]
        for pod in pods:
            self.edit_pod(pod.name, labels=Labels({**pod.labels, name: "yes"}))
        status = {"currentHealthy": len(pods), "desiredHealthy": at_least}
        status["disruptionsAllowed"] = len(pods) - at_least if allowed is None else allowed
        item = {"metadata": {"name": name, "namespace": "default"}, "status": status}
        item["spec"] = {"selector": {"matchLabels": {name: "yes"}}, **spec}
        self.index.surroundings.put_budget(None, decode.budget(raw(item)))

    @property
    def terminating(self):
        return sorted(name for name, pod in self.pods.items() if pod.state == "terminating")

    @property
    def inactive(self):
        return sorted(name for name, workload in self.workloads.items() if not workload.active)

    @property
    def stopped(self):
        """The jobs that we have deactivated, or evicted by the condition. Kueue may not have acted yet."""
        evicted = (
            name for name, w in self.workloads.items() if w.our_eviction and w.evicted_at is not None and w.queue
        )
        return sorted({*self.inactive, *evicted})

    @property
    def held(self):
        found = Counter()
        for workload in self.workloads.values():
            if workload.hold and not workload.hold.earmark_for:
                found[workload.hold.queue] += sum(workload.hold.usage.values())
        return dict(found)

    @property
    def earmarks(self):
        return [w.hold.earmark_for for w in self.workloads.values() if w.hold and w.hold.earmark_for]

    def told(self, name):
        return {n.reason: n.message for n in self.notices if n.about.name == name}


def job_owner(*rules):
    item = {"metadata": {"name": "gang", "namespace": "default"}, "spec": {"podFailurePolicy": {"rules": rules}}}
    return decode_owner("batch/v1", "Job", raw(item, uid="Job gang"))
