"""Which pods belong to one service, so that a planned move takes only one of them at a time."""

from collections.abc import Iterable

from backstop_reconciler.model.job_kinds import kind_of
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.stored import MovingService
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery.affected_jobs import AffectedJob


def of(view: ClusterView, pod: Pod) -> str:
    """The UID of the topmost owner of a pod that serves, such as its Deployment. Nothing for any other pod."""
    chain = list(view.index.chain(pod.owner))
    return chain[-1].uid if any(kind_of(ref).serves or kind_of(ref).has_spare_pods for ref in chain) else ""


def lacks_a_pod(view: ClusterView, service: str, affected: AffectedJob) -> bool:
    """A pod that was unready before the nodes were due holds up nothing, since it may never be ready."""
    records = (record for node in view.node_index.named(affected.nodes) for record in (node.maintenance, node.repair))
    began, pods = min((record.since for record in records if record), default=view.now), _pods(view).get(service, ())
    has_new = any(
        pod.state in ("gated", "live") and pod.created >= int(began) and not _serves(view, pod) for pod in pods
    )
    is_ending = any(pod.may_still_run(view.now) and view.is_leaving(pod) for pod in pods)
    # Between an old pod's end and its successor's creation, no pod shows that one is missing.
    last = _recent(view).get(service)
    return has_new or is_ending or bool(last and _serving(view, service) < last.serving)


def moving(view: ClusterView, stopped: Iterable[Pod]) -> dict[str, MovingService]:
    """For our state, with the pods that this plan stops."""
    hit = {service for pod in stopped if (service := of(view, pod))}
    return _recent(view) | {service: MovingService(round(view.now, 3), _serving(view, service)) for service in hit}


def _recent(view: ClusterView) -> dict[str, MovingService]:
    """A service that was scaled down meanwhile never has as many pods again."""
    known, patience = view.snapshot.state.moving_services, view.settings.recovery.replace_within
    return {service: last for service, last in known.items() if view.now - last.at < patience}


def _serving(view: ClusterView, service: str) -> int:
    return sum(_serves(view, pod) for pod in _pods(view).get(service, ()))


def _serves(view: ClusterView, pod: Pod) -> bool:
    return pod.placed and pod.ready and not view.is_leaving(pod)


def _pods(view: ClusterView) -> dict[str, list[Pod]]:
    if (key := "pods by service") not in view.cache:
        by_owner: dict[str, list[Pod]] = {}
        for pod in view.index.pods.values():
            if pod.owner and pod.may_be_a_job:
                by_owner.setdefault(pod.owner.uid, []).append(pod)
        view.cache[key] = {}
        for pods in by_owner.values():
            view.cache[key].setdefault(of(view, pods[0]), []).extend(pods)
    found: dict[str, list[Pod]] = view.cache[key]
    return found
