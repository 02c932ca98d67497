"""A cluster for the simulation: the reconciler's real writes, and what Kueue, Jobs and kubelets do about them."""

import dataclasses
import itertools
from collections import Counter
from typing import NamedTuple

from backstop_core import faults, names
from backstop_core import stored as core_stored
from backstop_core.api import Write
from backstop_core.settings import Settings
from backstop_core.text import timestamp
from backstop_reconciler.cluster import node_writes, writes
from backstop_reconciler.model import actions, stored
from backstop_reconciler.model.queueing import KUEUE
from backstop_reconciler.planning import planner
from backstop_sandbox import objects
from tests.simulation.api_server import ApiServer, Conflict
from tests.simulation.recipes import NODE_GPUS
from tests.support.planner.build import GPU, NOW

JOB_NAME, INDEX = "batch.kubernetes.io/job-name", "batch.kubernetes.io/job-completion-index"
STUCK_GRACE = 30


class Stop(NamedTuple):
    """A running pod that was deleted, as the Job controller would judge it."""

    job: str
    is_marked: bool
    is_tracked: bool
    is_for_backlog: bool
    """Kueue preempted it for a job that was not recovering, so it is not our doing."""


class Cluster:
    def __init__(self, items, nodes, settings):
        self.api, self.settings, self.now = ApiServer(), Settings.model_validate(settings), NOW
        self.nodes, self.pods, self.workloads = (self.api.values[kind] for kind in ("Node", "Pod", "Workload"))
        self.notices, self.stops, self.abandoned = [], [], []
        self.unkillable = set()
        """The names of the pods that end only when they are abandoned."""
        self.after_write = lambda write: None
        self.after_action = lambda action: None
        self._serial = itertools.count()
        for item in (objects.flavor(), *items):
            self.api.put(item)
        for name in (f"n{number}" for number in range(nodes)):
            size = {GPU: NODE_GPUS, "cpu": 64, "pods": 110}
            status = {"capacity": size, "allocatable": size, "conditions": [self._condition("Ready")]}
            metadata = {"name": name, "labels": {"pool": "gpu", "kubernetes.io/hostname": name}}
            self.api.put({"kind": "Node", "metadata": metadata, "status": status})

    def _condition(self, kind, is_true=True, reason="", message=""):
        said = {"reason": reason, "message": message, "lastTransitionTime": timestamp(self.now)}
        return {"type": kind, "status": str(is_true), **said}

    def _set_conditions(self, kind, name, *conditions, **status):
        self.api.patch(kind, name, {"status": {"conditions": conditions, **status}})

    # Nodes and their agents.

    def label(self, kind, name, labels):
        self.api.patch(kind, name, {"metadata": {"labels": labels}})

    def record(self, node, fenced=False, **fields):
        notes = {names.HEALTH_ANNOTATION: faults.HealthRecord(faults.VERSION, **fields).encode()}
        taints = [{"key": names.TAINT, "value": "gpu", "effect": "NoSchedule"}] if fenced else []
        self.api.patch("Node", node, {"metadata": {"annotations": notes}, "spec": {"taints": taints}})

    def log_xid(self, node, *pods, fenced=True):
        fault = faults.Fault("0000:3b:00", "gpu", "failed", "GpuLost", "lost", self.now)
        holders = tuple(faults.Holder(f"default/{pod.name}", pod.created + 1) for pod in pods)
        self.record(node, fenced, faults=(fault,), holders={fault.device: holders})

    def offer(self, node, gpus):
        self.api.patch("Node", node, {"status": {"allocatable": {GPU: gpus}}})

    def switch_off(self, node):
        self._set_conditions("Node", node, self._condition("Ready", False))

    # Jobs and their pods.

    def submit(self, job, priority):
        name, spec = job["metadata"]["name"], job["spec"]
        self.api.put(job)
        pod_set = {"name": "main", "count": spec["parallelism"], "template": spec["template"]}
        wanted = {"queueName": job["metadata"]["labels"][objects.QUEUE_LABEL], "priority": priority}
        workload = {"apiVersion": KUEUE, "kind": "Workload", "metadata": self._owned_by(name, name)}
        status = {"conditions": [self._condition("QuotaReserved", False)]}
        self.api.put(workload | {"spec": wanted | {"podSets": [pod_set]}, "status": status})

    def _owned_by(self, job, name):
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": f"Job {job}", "controller": True}
        born = timestamp(self.now)
        return {"name": name, "namespace": "default", "creationTimestamp": born, "ownerReferences": [owner]}

    def finish(self, name):
        for pod in self.pods_of(name):
            self.api.delete("Pod", pod.name)
        self.api.delete("Workload", name)

    def pods_of(self, name):
        return [pod for pod in self.pods.values() if pod.workload == name]

    def make_pods(self, name):
        """The Job controller makes a pod for each index that has none, or only a terminating one."""
        spec = self.api.json["Job"][name]["spec"]
        awaits_old = spec.get("podReplacementPolicy") == "Failed" or spec.get("podFailurePolicy", {}).get("rules")
        taken = {pod.labels[INDEX] for pod in self.pods_of(name) if awaits_old or pod.state == "live"}
        for index in (str(number) for number in range(spec["parallelism"]) if str(number) not in taken):
            metadata = self._owned_by(name, f"{name}-{index}-{next(self._serial)}")
            metadata["labels"] = {**spec["template"]["metadata"]["labels"], JOB_NAME: name, INDEX: index}
            metadata |= {"annotations": {"kueue.x-k8s.io/workload": name}, "finalizers": [writes.JOB_TRACKING]}
            status = {"phase": "Pending", "conditions": [self._condition("PodScheduled", False, "Unschedulable")]}
            self.api.put({"kind": "Pod", "metadata": metadata, "spec": spec["template"]["spec"], "status": status})

    def bind(self, pod, node):
        status = {"phase": "Running", "conditions": [self._condition("PodScheduled"), self._condition("Ready")]}
        self.api.patch("Pod", pod.name, {"spec": {"nodeName": node}, "status": status})

    def _delete_pod(self, pod, is_tracked, preempted_for=""):
        grace = self.api.json["Pod"][pod.name]["spec"]["terminationGracePeriodSeconds"]
        grace = STUCK_GRACE if pod.name in self.unkillable else grace
        if pod.placed:
            is_for_backlog = bool(preempted_for) and not self.workloads[preempted_for].in_recovery
            self.stops.append(Stop(pod.workload, pod.disruption_target, is_tracked, is_for_backlog))
        if not (pod.node and grace):
            self.api.delete("Pod", pod.name)
        elif not pod.deadline:
            self.api.patch("Pod", pod.name, {"metadata": {"deletionTimestamp": timestamp(self.now + grace)}})

    def run_controllers(self):
        """Kubelets end the pods whose time is up, Kueue acts on evictions, and Jobs make the pods that they lack."""
        for pod in [pod for pod in self.pods.values() if pod.deadline and pod.deadline <= self.now]:
            if pod.name not in self.unkillable:
                self.api.delete("Pod", pod.name)
        live = Counter(pod.workload for pod in self.pods.values() if pod.state == "live")
        for workload in [workload for workload in self.workloads.values() if workload.queue and not workload.hold]:
            if not workload.active:
                self.evict(workload.uid, "Deactivated")
            elif workload.evicted_at is not None:
                self._release(workload.uid)
            elif live[workload.uid] < workload.pod_sets[0].count:
                self.make_pods(workload.uid)

    # Kueue.

    def admit(self, name):
        workload = self.workloads[name]
        usage = {resource: f"{n}m" if resource == "cpu" else n for resource, n in workload.demand.items()}
        assigned = {"count": workload.pod_sets[0].count, "flavors": dict.fromkeys(usage, "gpu"), "resourceUsage": usage}
        conditions = [self._condition("QuotaReserved"), self._condition("Admitted")]
        for condition in self.api.json["Workload"][name]["status"]["conditions"]:
            if condition["type"] == "Evicted":
                conditions.append(self._condition("Evicted", False, message=f"Previously: {condition['message']}"))
        admission = {"clusterQueue": workload.local_queue, "podSetAssignments": [assigned]}
        self._set_conditions("Workload", name, *conditions, admission=admission)
        self.make_pods(name)

    def evict(self, name, reason, preempted_for=""):
        """Kueue never releases the quota of a hold that it evicts, since a hold has no job to stop."""
        message = f"Preempted for a workload (UID: {preempted_for})" if preempted_for else reason
        self._set_conditions("Workload", name, self._condition("Evicted", True, reason, message))
        if not self.workloads[name].hold:
            self._release(name, preempted_for)

    def _release(self, name, preempted_for=""):
        """A suspended Job takes its finalizer off its pods."""
        conditions = self._condition("QuotaReserved", False), self._condition("Admitted", False)
        self._set_conditions("Workload", name, *conditions, admission=None)
        for pod in self.pods_of(name):
            self._delete_pod(pod, False, preempted_for)

    # The reconciler.

    def plan(self):
        return planner.plan(self.api.snapshot(), self.settings, self.now)

    def step(self):
        """Makes a plan and writes it. As in the applier, a conflict ends its list of steps."""
        plan = self.plan()
        self.notices += plan.notices
        are_holds_made = all([self._run(steps) for steps in plan.holds])  # noqa: C419
        for steps in (*(plan.after_holds if are_holds_made else ()), *plan.steps, *plan.labelling):
            self._run(steps)
        return plan

    def _run(self, steps):
        written = {}
        for action in steps:
            if action.target in written:
                workload = dataclasses.replace(action.workload, version=written[action.target])
                action = dataclasses.replace(action, workload=workload)
            try:
                version = self._do(action)
            except Conflict:
                return False
            if isinstance(action, actions.Advance | actions.Wake):
                written[action.target] = version
            self.notices += getattr(action, "notices", ())
            self.after_action(action)
        return True

    def _do(self, action):
        if isinstance(action, actions.SaveState):
            data = {stored.STATE_KEY: core_stored.write(action.state)}
            return self.api.put({"kind": "ConfigMap", "metadata": {"name": action.target.name}, "data": data})
        if isinstance(action, actions.SetMaintenance):
            return self._patch_node(action)
        if isinstance(action, actions.AbandonPod):
            self.abandoned.append(action.pod)
        for write in writes.of(action, self.now):
            is_our_queue = write.method == "POST" and write.about.kind in ("ClusterQueue", "LocalQueue")
            version = self._send(write, may_exist=is_our_queue)
        if isinstance(action, actions.AddHold):
            return self._do(actions.AdmitHold(self.workloads[action.name], action.queue))
        return version

    def _patch_node(self, action):
        patch = node_writes.BY_ACTION[type(action)].patch(action, self.api.json["Node"][action.node.name])
        patch["metadata"]["managedFields"] = [
            {"manager": names.FIELD_MANAGER, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}
        ]
        self._send(Write("PATCH", action.target, patch), may_exist=False)

    def _send(self, write, may_exist):
        try:
            self.api.check(write)
        except Conflict:
            if may_exist:
                return None
            raise
        if write.subresource != "/eviction":
            self.api.send(write)
        elif "dryRun" not in write.body["deleteOptions"]:
            self._set_conditions("Pod", write.about.name, self._condition("DisruptionTarget"))
            is_tracked = "finalizers" in self.api.json["Pod"][write.about.name]["metadata"]
            self._delete_pod(self.pods[write.about.name], is_tracked)
        version = getattr(self.workloads.get(write.about.name), "version", None)
        self.after_write(write)
        return version

    @property
    def carriers(self):
        """The queues that have a hold for lost GPUs."""
        return {w.hold.queue for w in self.workloads.values() if w.hold and not w.hold.earmark_for}

    def told(self, name):
        return {notice.reason: notice.message for notice in self.notices if notice.about.name == name}
