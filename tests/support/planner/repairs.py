"""A cluster in which the test plays the agents that repair."""

import dataclasses

from msgspec.structs import replace

from backstop_core.faults import Attempt, Gpu, HealthRecord, Inventory
from tests.support.planner.build import DEVICE, Cluster
from tests.support.planner.scenes import QUEUES


class Fleet(Cluster):
    def __init__(self, *items, repair=(), verifies=False, model="H100", **settings):
        super().__init__(*(items or QUEUES), repair={"mode": "auto", "startAfter": "0s", **dict(repair)}, **settings)
        self.snapshot = dataclasses.replace(self.snapshot, verifies=verifies)
        self.gpus = (Gpu(DEVICE, "GPU-a", nvlinks=4, index=0, model=model), Gpu("b", "GPU-b", index=1, model=model))

    def says(self, name="n0", **changes):
        self.node(name, record=replace(self.nodes[name].record, **changes))

    def breaks(self, xid, name="n0", *pods, **fault):
        before = self.nodes[name].record or HealthRecord(1, "boot")
        self.fail(name, *pods, xid=xid, **{"reason": f"Xid{xid}", **fault})
        self.says(name, boot_id=before.boot_id, may_repair=True, inventory=Inventory(self.gpus))

    def settle(self, after=1):
        """Returns what each agent may do now."""
        for wait in (after, 0, 0, 0):
            plan = self.step(wait)
        return {name: self.nodes[name].repair.action for name in plan.repairs}

    def does_it(self, name="n0"):
        record, asked = self.nodes[name].record, self.nodes[name].repair
        seen = tuple(replace(fault, repair_evidence="seen") for fault in record.faults)
        boot_id = record.boot_id + "+" * (asked.action == "reboot")
        self.says(name, faults=seen, boot_id=boot_id, attempt=Attempt(asked.request, "done"))
        self.settle()

    def heals(self, name="n0"):
        self.says(name, faults=())
        return self.settle()

    def stands(self, name="n0"):
        record = self.nodes[name].repair
        return record and (record.phase, record.keeps_fence)

    @property
    def why(self):
        return self.nodes["n0"].repair.why
