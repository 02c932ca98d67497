"""A planner's cluster of NVLink racks, and the manifests of the same on real Kueue."""

import dataclasses

from backstop_reconciler.model import dra
from backstop_reconciler.model.kubernetes import HOSTNAME, ClaimRef, Topology
from backstop_reconciler.model.labels import Labels
from backstop_sandbox import objects, racks
from backstop_sandbox.racks import CLIQUE, NODE_GPUS
from tests.simulation import racks as generated
from tests.simulation.racks import Tenant
from tests.support.planner import specs
from tests.support.planner.build import GPU, Cluster, raw

TOPOLOGY = objects.kueue_object("Topology", "racks", {"levels": [{"nodeLabel": CLIQUE}, {"nodeLabel": HOSTNAME}]})
OWN = {"batch.kubernetes.io/job-name": "gang"}


def queues(nodes, tie):
    """The gang's queue owns every GPU."""
    yield from (TOPOLOGY, objects.flavor(topologyName="racks")) if tie != "affinity" else ()
    for name, share, reclaim in (("own", nodes, "Any"), ("lend", 0, "Never")):
        quotas = objects.group({"cpu": 10_000, GPU: share * NODE_GPUS, racks.QUOTA: share})
        yield from objects.queue(name, 0, reclaim=reclaim, resourceGroups=[quotas])


def gang_pod(scene):
    near = specs.near(specs.term(CLIQUE, OWN)) if scene.tie == "affinity" else {}
    return near | (racks.CLAIMING if scene.has_channels else {})


def lent(sizes, tie="topology", together=16, has_channels=True, idle=()):
    """Racks of these sizes. The gang is in the first, or with slices in the first two. Other nodes have a borrower."""
    rack_of = {f"r{rack}-{number}": f"r{rack}" for rack, size in enumerate(sizes) for number in range(size)}
    gang = tuple(f"r{rack}-{number}" for rack in range(1 + (tie == "slices")) for number in range(together))
    others = tuple(Tenant(f"on-{node}", (node,)) for node in rack_of if node not in (*gang, *idle))
    return generated.Racks(0, rack_of, tie, has_channels, gang, others, "one")


class RackCluster(Cluster):
    def __init__(self, scene, **settings):
        super().__init__(*queues(scene.nodes, scene.tie), nodes=0, **settings)
        self.index.put_device_claim(None, dra.device_claim("ResourceClaimTemplate", raw(racks.TEMPLATE)))
        for node, rack in scene.rack_of.items():
            self.node(node, NODE_GPUS)
            self.relabel(node, {CLIQUE: rack})
            if scene.has_channels:
                self.index.devices.put_slice(None, dra.resource_slice(raw(racks.resource_slice(node))))
        self._add_gang(scene)
        for tenant in scene.others:
            self.job(tenant.name, "lend" if tenant.borrows else "own", tenant.nodes, tenant.gpus)

    def _add_gang(self, scene):
        self.job("gang", "own", scene.gang, NODE_GPUS, pod=gang_pod(scene))
        required = {"topology": Topology(CLIQUE, "main"), "slices": Topology("", "main", ((CLIQUE, scene.together),))}
        [pod_set] = self.workloads["gang"].pod_sets
        rules = pod_set.placement.rules._replace(topology=required.get(scene.tie))
        placement, level = dataclasses.replace(pod_set.placement, rules=rules), HOSTNAME * (scene.tie in required)
        self.edit("gang", pod_sets=(dataclasses.replace(pod_set, placement=placement, assigned_by=level),))
        for number in range(len(scene.gang)):
            claims = (ClaimRef("", "channel"),) * scene.has_channels
            self.edit_pod(f"gang-{number}", labels=Labels(OWN), device_claims=claims)

    def take(self):
        found = super().take()
        return dataclasses.replace(found, nodes=self.index.devices.nodes(found.nodes))

    def lose(self, *nodes, **fault):
        for node in nodes:
            self.fail(node, *(name for name, pod in self.pods.items() if pod.node == node), **fault)
        return self

    def outcome(self):
        """Whether the gang is expected back, and at whose cost."""
        route = self.plan().routes["gang"]
        return route.has_room, sorted(victim.uid for victim in route.forecast.victims) if route.has_room else []


def run(scene):
    return generated.judge(scene, *RackCluster(scene).lose(*scene.failed()).outcome())
