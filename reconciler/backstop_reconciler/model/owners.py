"""The objects above pods, from JSON into the model: above all, what each does when it loses a pod."""

import msgspec

from backstop_core import names
from backstop_reconciler.model.job_kinds import listed_kind
from backstop_reconciler.model.kubernetes import DEFAULT_POD_LOSS, KILL_CODES, Owner, PodLossPolicy
from backstop_reconciler.model.wire import Object, Wire


def is_read_whole(api_version: str, kind: str) -> bool:
    return listed_kind(api_version, kind).is_read_whole


class _ExitCodes(Wire, frozen=True):
    operator: str
    values: tuple[int, ...] = ()


class _OnCondition(Wire, frozen=True):
    type: str
    status: str = "True"


class _FailureRule(Wire, frozen=True):
    action: str
    on_exit_codes: _ExitCodes | None = None
    on_pod_conditions: tuple[_OnCondition, ...] | None = None

    def matches(self, exit_code: int, disruption_target: bool) -> bool:
        if self.on_exit_codes:
            return (exit_code in self.on_exit_codes.values) == (self.on_exit_codes.operator == "In")
        return disruption_target and _OnCondition("DisruptionTarget") in (self.on_pod_conditions or ())


class _FailurePolicy(Wire, frozen=True):
    rules: tuple[_FailureRule, ...] = ()

    def actions(self, disruption_target: bool) -> set[str]:
        """What the policy does about a killed pod. The first rule that matches decides."""
        return {
            next((r.action for r in self.rules if r.matches(code, disruption_target)), "Count") for code in KILL_CODES
        }

    def on_mark(self) -> str:
        """What the policy does about a pod that is marked and has no exit code."""
        return next((rule.action for rule in self.rules if not rule.on_exit_codes and rule.matches(0, True)), "Count")


class _Restarts(Wire, frozen=True):
    max_restarts: int = 0
    restart_strategy: str = ""
    rdzv_host: str = ""


class _Role(Wire, frozen=True):
    restart_policy: str = ""
    failed: int = 0


class _RunPolicy(Wire, frozen=True):
    backoff_limit: int | None = None


class _OwnerSpec(Wire, frozen=True):
    pod_failure_policy: _FailurePolicy = _FailurePolicy()
    pod_replacement_policy: str = ""
    parallelism: int | None = None
    completions: int | None = None
    failure_policy: _Restarts = _Restarts()
    leader_worker_template: _Role | None = None
    elastic_policy: _Restarts = _Restarts()
    run_policy: _RunPolicy = _RunPolicy()
    pytorch_replica_specs: dict[str, _Role] = {}
    jax_replica_specs: dict[str, _Role] = {}
    mpi_replica_specs: dict[str, _Role] = {}
    paddle_replica_specs: dict[str, _Role] = {}
    tf_replica_specs: dict[str, _Role] = {}
    xgb_replica_specs: dict[str, _Role] = {}

    def restart_policies(self) -> dict[str, str]:
        """By Kubeflow's replica type. Only a PyTorchJob's default is OnFailure."""
        others = self.jax_replica_specs | self.mpi_replica_specs | self.paddle_replica_specs
        others |= self.tf_replica_specs | self.xgb_replica_specs
        torch = {name: role.restart_policy or "OnFailure" for name, role in self.pytorch_replica_specs.items()}
        return torch | {name: role.restart_policy for name, role in others.items()}


class _OwnerStatus(Wire, frozen=True):
    succeeded: int = 0
    restarts: int = 0
    restarts_count_towards_max: int = 0
    current_in_place_restart_attempt: int = 0
    replica_statuses: dict[str, _Role] = {}


class _Owner(Object, frozen=True):
    spec: _OwnerSpec = _OwnerSpec()
    status: _OwnerStatus = _OwnerStatus()


def _pod_loss_policy(item: _Owner) -> PodLossPolicy:
    spec, status = item.spec, item.status
    if spec.failure_policy.restart_strategy == "InPlaceRestart":
        # The attempt rises with a restart of any kind, and JobSet takes off those that its policy does not count.
        used = status.current_in_place_restart_attempt - (status.restarts - status.restarts_count_towards_max)
        return PodLossPolicy(rejoins=True, exhausted=used >= spec.failure_policy.max_restarts)
    if group := spec.leader_worker_template:
        return PodLossPolicy(restarts_group=group.restart_policy not in ("None", "Default"))
    if policies := spec.restart_policies():
        limit, failed = spec.run_policy.backoff_limit, sum(role.failed for role in status.replica_statuses.values())
        return PodLossPolicy(
            rejoins=spec.elastic_policy.max_restarts > 0,
            exhausted=limit is not None and failed + 1 >= limit,
            tolerant_roles=frozenset(role.lower() for role, how in policies.items() if how in ("OnFailure", "Always")),
            rendezvous=spec.elastic_policy.rdzv_host.partition(".")[0] or f"{item.metadata.name}-worker-0",
        )
    return (
        PodLossPolicy(free=True)
        if spec.pod_failure_policy.actions(disruption_target=True) == {"Ignore"}
        else DEFAULT_POD_LOSS
    )


def decode_owner(api_version: str, kind: str, raw: bytes) -> Owner:
    item = msgspec.json.decode(raw, type=_Owner)
    policy = item.spec.pod_failure_policy
    unmarked = policy.actions(disruption_target=False)
    return Owner(
        item.metadata.ref(api_version, kind),
        item.metadata.controller,
        item.metadata.ignored,
        dies_unmarked=bool(unmarked & {"FailJob", "FailIndex"}),
        saved_by_mark=policy.actions(disruption_target=True) == {"Ignore"} != unmarked,
        when_unsure=item.metadata.annotations.get(names.WHEN_UNSURE_ANNOTATION, ""),
        when_stalled=item.metadata.annotations.get(names.WHEN_STALLED_ANNOTATION, ""),
        restart=item.metadata.restart,
        pod_loss=_pod_loss_policy(item),
        dies_marked=policy.on_mark() in ("FailJob", "FailIndex"),
        awaits_old_pods=item.spec.pod_replacement_policy == "Failed" or bool(policy.rules),
        is_work_queue=item.spec.parallelism is not None and item.spec.completions is None,
        has_succeeded_pod=item.status.succeeded > 0,
    )
