"""A cluster of Volcano gangs for the planner, and what is done to their pods."""

import json
from collections import defaultdict

from backstop_reconciler.cluster import snapshots
from backstop_reconciler.cluster.inputs import normal
from backstop_reconciler.model import actions, decode
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.owners import decode_owner
from backstop_reconciler.planning.scheduler_list import SCHEDULERS
from backstop_reconciler.schedulers.base import Objects
from tests.support.planner import volcano_objects
from tests.support.planner.build import Cluster
from tests.support.planner.volcano_objects import GPU, configmap, queue, running

QUEUES = [queue("own", deserved={GPU: 32}), queue("lend")]
RESTART = {"event": "PodEvicted", "action": "RestartJob"}


class Gangs(Cluster):
    """A gang on n0 and n1, whose GPU on n0 has failed, and a borrower on n2. It is restarted in one step."""

    def __init__(self, gang=None, queues=QUEUES, conf=volcano_objects.SOUND, borrower="lend", **settings):
        settings["recovery"] = {"replacePods": False, **settings.get("recovery", {})}
        super().__init__(nodes=3, **settings)
        self.items = [configmap(conf), *queues, *(gang or self.gang()), *running("b", borrower, ["n2"], 8)]
        self.done = []
        self.fail("n0", "gang-0")

    @staticmethod
    def gang(**spec):
        return running("gang", "own", ["n0", "n1"], 8, **spec)

    def take(self):
        """As the reconciler does: with an index of PodGroups, and nothing made up for what is missing."""
        volcano, found, pods, owners = SCHEDULERS["volcano"], {}, [], []
        for item in self.items:
            text = json.dumps(normal.with_identity(item, "default")).encode()
            pods += [decode.pod(text)] if item["kind"] == "Pod" else []
            owners += [decode_owner(item["apiVersion"], "Job", text)] if item["kind"] == "Job" else []
            for kind in volcano.kinds:
                matches = (kind.api_version, kind.kind) == (item["apiVersion"], item["kind"])
                found.setdefault(kind.kind, []).extend([kind.decode(text)] if matches else [])
        groups = Index(pods, (group.workload for group in found["PodGroup"]), owners, volcano.job_of_pod)
        objects = {"kueue": Objects(defaultdict(list)), "volcano": Objects(found, index=groups)}
        return snapshots.snapshot(self.nodes.values(), Index(pods, (), owners), self.state, objects, {})

    def apply(self, action):
        if isinstance(action, actions.TagPod | actions.DeletePod):
            self.done.append((type(action).__name__, action.pod.name))
            meta = next(i for i in self.items if i["metadata"]["name"] == action.pod.name)["metadata"]
            if isinstance(action, actions.TagPod):
                meta["annotations"][action.annotation] = "true"
            else:
                meta["deletionTimestamp"] = "2025-01-01T00:00:00Z"
        else:
            super().apply(action)

    def run(self, *pauses):
        for pause in pauses or (0, 0, 0, 0):
            self.step(pause)
        return self.done

    def replace_pods(self, *on):
        for item, node in zip((i for i in self.items if i["metadata"]["name"].startswith("gang-")), on, strict=True):
            item["metadata"] = {
                **item["metadata"],
                "uid": f"new {item['metadata']['name']}",
                "creationTimestamp": "2000-01-01T00:00:00Z",
            }
            del item["metadata"]["deletionTimestamp"]
            item["spec"]["nodeName"] = node


DELETED = [("DeletePod", "gang-0"), ("DeletePod", "gang-1")]
TAGGED = [("TagPod", "gang-0"), ("TagPod", "gang-1")]
