"""What is wrong between quota, nodes and the jobs on them."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from backstop_core import names
from backstop_core.text import listed
from backstop_reconciler.fleet.losses import Loss
from backstop_reconciler.model.findings import Finding, Subject
from backstop_reconciler.model.index import NOBODY, VACANT
from backstop_reconciler.model.queueing import FlavorResource, Workload
from backstop_reconciler.placement import fit
from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue.doctor import fixes
from backstop_reconciler.schedulers.kueue.holds import lost_gpus
from backstop_reconciler.schedulers.kueue.quota.ledger import Ledger
from backstop_reconciler.schedulers.kueue.view import View

CHECK_NODES = f"Add the admission check {names.NODE_FIT} to its ClusterQueue, or a hostname-only Topology to the flavor"


def unbacked(view: View, losses: Mapping[str, Loss], ledger: Ledger) -> Iterator[Finding]:
    resources = {
        flavor_resource.resource
        for account in view.tree.accounts()
        for flavor_resource in view.gpu_usage(account.total)
    }
    if not (view.nodes and resources):
        return
    for pool in lost_gpus.pools(view, losses, (), resources):
        flavor_resources = [FlavorResource(flavor, pool.resource) for flavor in pool.flavors]
        held = sum(
            w.usage.get(flavor_resource, 0)
            for w in view.holds
            if w.hold and not w.hold.earmark_for
            for flavor_resource in flavor_resources
        )
        excess = pool.quota - pool.usable - held
        if excess > 0 and set(pool.flavors).isdisjoint(view.settings.recovery.autoscaled_flavors):
            flavor_resource = max(
                flavor_resources,
                key=lambda flavor_resource: sum(a.quota(flavor_resource).nominal for a in view.tree.accounts()),
            )
            fix = fixes.Fix(fixes.taken_from(ledger, view.tree.accounts(), flavor_resource, excess, used_too=True))
            message = (
                f"Queues have {pool.quota} {pool.resource} of quota, and healthy nodes have {pool.usable}"
                + (f" ({held} are held)" if held else "")
                + ". Kueue gives out the rest instead of reclaiming"
            )
            # A topology-aware flavor gets no hold.
            if (states := _away(view, pool.resource)) and not view.flavors[flavor_resource.flavor].topology:
                words = (
                    f"While nodes are away, set recovery.lostNodes: [{', '.join(states)}] so that their quota is held"
                )
                yield Finding("quota-unbacked", f"ResourceFlavor/{','.join(pool.flavors)}", message, words)
            else:
                others = "bring nodes back, or list the flavor in recovery.autoscaledFlavors"
                words = f"{fix}; or {others}" if fix.nominal else f"Lower the quota, {others}"
                yield Finding("quota-unbacked", f"ResourceFlavor/{','.join(pool.flavors)}", message, words, fix.patches)


def _away(view: View, resource: str) -> list[str]:
    """The states of the GPU nodes that take no pods, and that do not count as lost."""
    nodes = [node for node in view.snapshot.nodes if node.capacity.get(resource) and not (node.fenced or node.ignored)]
    states = {"Cordoned" if node.ready else "NotReady" for node in nodes if node.cordoned or not node.ready}
    return sorted(states.difference(view.settings.recovery.lost_nodes))


def unqueued(view: View, room: fit.Room | None, workloads: Iterable[Workload]) -> Iterator[Finding]:
    """Manifests that name no queue go straight to kube-scheduler, in the order given."""
    for workload in workloads:
        about, shapes = f"{workload.owners[0].kind}/{workload.ref}", fit.gang(workload, [{}], {})
        if not room:
            yield Finding("not-checked", about, "It names no queue, and no Node is among the files", "Include them")
        elif room.fits(shapes):
            room.book(workload.uid, shapes)
        else:
            found = no_room(view, room, workload, shapes, "It names no queue, and its pods will sit Pending")
            yield dataclasses.replace(found, object=about, fix="Make its pods smaller, or free a node")


def unseen(view: View, subject: Subject, knows_pods: bool) -> Iterator[Finding]:
    if not (knows_pods or subject.live) and view.workloads:
        message = "None is among the files, so it was not fully checked whether pods fit on nodes"
        yield Finding("not-checked", "Pod" if view.nodes else "Node", message, "Include them")


def no_room(view: View, room: fit.Room, workload: Workload, shapes: list[fit.Shape], what_happens: str) -> Finding:
    about = f"Workload/{workload.ref}"
    for shape in shapes:
        suits, tenancies = room.suitable(shape.placement), view.index.node_usage
        if shape.count and not any(
            fit.slots(shape.requests, node.allocatable, tenancies.get(name, VACANT).tenants.get(NOBODY, {}))
            and suits(name)
            for name, node in room.nodes.items()
        ):
            message = f"No healthy node that suits it could hold a pod of {shape}. {what_happens}"
            return Finding("pod-fits-no-node", about, message, f"Make the pod smaller. {CHECK_NODES}")
    why = fit.obstacle(room, shapes) if not room.is_plain(shapes) else ""
    why = why or fit.why_not(room, shapes)
    return Finding("no-room-on-nodes", about, f"{why[0].upper()}{why[1:]}. {what_happens}", CHECK_NODES)


def stuck(view: View, room: fit.Room | None) -> Iterator[Finding]:
    if not room:
        return
    for uid, shape in room.waiting:
        if workload := view.workloads.get(uid):
            yield no_room(view, room, workload, [shape], "It is admitted, and keeps its quota from jobs that would fit")


def unreleased(view: View) -> Iterator[Finding]:
    for workload in filter(view.is_stuck, view.tracked_workloads):
        message = f"It was evicted, but still counts against ClusterQueue {workload.queue}"
        fix = "See why its job has not stopped, or delete the Workload"
        yield Finding("quota-not-released", f"Workload/{workload.ref}", message, fix)


def fragile(view: View) -> Iterator[Finding]:
    for workload in view.workloads.values():
        # Nothing can be said of a Workload with neither pods nor a job in sight.
        known = view.pods_of[workload.uid] or any(owner.uid in view.index.owners for owner in workload.owners)
        if known and not workload.over and view.gpus(workload.demand):
            fate = survival.assess(view, workload)
            if fate.code == "WouldNotSurvive":
                message = f"After a failure it would be left hanging, since {fate.why}"
                fix = "Run it as a Job that survives suspension, or set recovery.allowDestructive"
                yield Finding("would-not-survive", f"Workload/{workload.ref}", message, fix)


def agents(view: View, live: bool) -> Iterator[Finding]:
    nodes = [node for node in view.snapshot.nodes if view.gpus(node.capacity) and not node.ignored]
    missing = sorted(node.name for node in nodes if not node.record)
    # Files with no agent at all are a look before installing.
    if missing and (live or len(missing) < len(nodes)):
        message = f"{len(missing)} of {len(nodes)} GPU nodes have no health annotation: {listed(missing)}"
        fix = "Check that the agent's nodeSelector and tolerations cover them"
        yield Finding("agent-missing", f"Node/{missing[0]}", message, fix)
