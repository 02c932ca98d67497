"""The pods that each kind of job asks for in its spec, counted as Kueue counts them."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from backstop_core import quantity
from backstop_core.api import Json
from backstop_reconciler.model.wire import Wire


class Role(NamedTuple):
    """It becomes one pod set of the job's Workload."""

    name: str
    pods: int
    template: Json


class Pods(NamedTuple):
    roles: list[Role]
    groups: int = 1
    """Each group of these pods has a Workload of its own."""
    priority_class: str = ""
    """It goes before that of any template."""
    doubt: str = ""
    """Something in the spec that bears on admission and is not modelled."""


class _Job(Wire, frozen=True):
    parallelism: int = 1
    completions: int | None = None
    template: dict[str, Any] = {}

    @property
    def at_once(self) -> int:
        return self.parallelism if self.completions is None else min(self.parallelism, self.completions)


def _part(value: object, *path: str) -> Json:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def doubts_of(template: Json) -> Iterator[str]:
    """What may keep the pods of a template from being made or placed, under any scheduler."""
    spec = _part(template, "spec")
    yield from (f"its {key}" for key in ("runtimeClassName", "schedulingGroup", "schedulingGates") if spec.get(key))
    containers = spec.get("containers")
    if not (containers and isinstance(containers, list)):
        yield "its pod template, which has no containers. Has the file lost its indentation?"
        return
    for container in containers:
        requests, limits = (_part(container, "resources", key) for key in ("requests", "limits"))
        for name in (name for name in requests | limits if "/" in name):
            if name not in limits or not _is_one_count(limits[name], requests.get(name, limits[name])):
                yield f"its {name}, for which a pod needs a whole number as its limit and no other as its request"


def _is_one_count(limit: Any, request: Any) -> bool:
    try:
        return (count := quantity.exact(limit)) == quantity.exact(request) and count >= 0 and count.denominator == 1
    except (ValueError, TypeError):
        return False


def of_pod(spec: Json) -> Pods:
    return Pods([Role("main", 1, {"spec": spec})])


def of_job(spec: Json) -> Pods:
    job = msgspec.convert(spec, _Job)
    return Pods([Role("main", job.at_once, job.template)])


class _JobTemplate(Wire, frozen=True):
    spec: _Job = _Job()


class _ReplicatedJob(Wire, frozen=True):
    name: str
    replicas: int = 1
    template: _JobTemplate = _JobTemplate()


class _JobSet(Wire, frozen=True):
    replicated_jobs: tuple[_ReplicatedJob, ...]


def of_job_set(spec: Json) -> Pods:
    jobs = msgspec.convert(spec, _JobSet).replicated_jobs
    return Pods([Role(job.name, job.replicas * job.template.spec.at_once, job.template.spec.template) for job in jobs])


class _Replicas(Wire, frozen=True):
    template: dict[str, Any]
    replicas: int = 1
    group_name: str = ""
    num_of_hosts: int = 1
    min_replicas: int = 0


class _SchedulingPolicy(Wire, frozen=True):
    priority_class: str = ""


class _RunPolicy(Wire, frozen=True):
    scheduling_policy: _SchedulingPolicy = _SchedulingPolicy()


def of_kubeflow(spec: Json) -> Pods:
    """Each kind has a field of its own, such as pytorchReplicaSpecs. Kueue takes the workers last."""
    field = next((key for key in map(str, spec) if key.endswith("ReplicaSpecs")), None)
    if not field:
        raise msgspec.ValidationError("it has no replica specs")
    replicas = sorted(msgspec.convert(spec[field], dict[str, _Replicas]).items(), key=lambda item: item[0] == "Worker")
    policy = msgspec.convert(spec.get("runPolicy", {}), _RunPolicy).scheduling_policy
    roles = [Role(name.lower(), its.replicas, its.template) for name, its in replicas]
    return Pods(roles, priority_class=policy.priority_class)


class _RayCluster(Wire, frozen=True):
    head_group_spec: _Replicas
    worker_group_specs: tuple[_Replicas, ...] = ()
    enable_in_tree_autoscaling: bool = False
    gcs_fault_tolerance_options: dict[str, Any] | None = None


def _of_ray(cluster: _RayCluster) -> Pods:
    workers = (Role(g.group_name, g.replicas * max(g.num_of_hosts, 1), g.template) for g in cluster.worker_group_specs)
    doubt = "what its GCS fault tolerance adds" if cluster.gcs_fault_tolerance_options is not None else ""
    if any(group.replicas < group.min_replicas for group in cluster.worker_group_specs):
        doubt = "its replicas, which are below its minReplicas"
    doubt = "its autoscaling, which Kueue takes only of an elastic job" if cluster.enable_in_tree_autoscaling else doubt
    return Pods([Role("head", 1, cluster.head_group_spec.template), *workers], doubt=doubt)


def of_ray_cluster(spec: Json) -> Pods:
    return _of_ray(msgspec.convert(spec, _RayCluster))


class _RayService(Wire, frozen=True):
    ray_cluster_config: _RayCluster


def of_ray_service(spec: Json) -> Pods:
    return _of_ray(msgspec.convert(spec, _RayService).ray_cluster_config)


class _RayJob(Wire, frozen=True):
    ray_cluster_spec: _RayCluster | None = None
    submission_mode: str = "K8sJobMode"
    submitter_pod_template: dict[str, Any] | None = None
    shutdown_after_job_finishes: bool = False


def of_ray_job(spec: Json) -> Pods:
    job = msgspec.convert(spec, _RayJob)
    if not job.ray_cluster_spec:
        return Pods([], doubt="the existing cluster that it selects")
    pods = _of_ray(job.ray_cluster_spec)
    if job.submission_mode == "K8sJobMode":
        usual = {"spec": {"containers": [{"resources": {"requests": {"cpu": "500m", "memory": "200Mi"}}}]}}
        pods.roles.append(Role("submitter", 1, job.submitter_pod_template or usual))
    elif job.submission_mode == "SidecarMode":
        pods = pods._replace(doubt="the sidecar that submits it")
    if not job.shutdown_after_job_finishes:
        pods = pods._replace(doubt="its lack of shutdownAfterJobFinishes: true, for which Kueue's webhook refuses it")
    return pods


class _Group(Wire, frozen=True):
    worker_template: dict[str, Any]
    leader_template: dict[str, Any] | None = None
    size: Annotated[int, msgspec.Meta(ge=1)] = 1


class _LeaderWorkerSet(Wire, frozen=True):
    leader_worker_template: _Group
    replicas: int = 1


def of_leader_worker_set(spec: Json) -> Pods:
    whole = msgspec.convert(spec, _LeaderWorkerSet)
    group = whole.leader_worker_template
    if group.leader_template is None:
        return Pods([Role("main", group.size, group.worker_template)], whole.replicas)
    return Pods(
        [Role("leader", 1, group.leader_template), Role("worker", group.size - 1, group.worker_template)],
        whole.replicas,
    )
