"""One node's story, with all that a vendor's ticket needs."""

from typing import Any

from backstop_core import faults
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import overview


def story(view: ClusterView, node: Node) -> dict[str, Any]:
    record, restarts = node.record or faults.HealthRecord(faults.VERSION), view.snapshot.state.restarts.values()
    affected = [(str(w.ref), w.recovery) for w in view.tracked_workloads if w.recovery and not w.recovery.parked_for]
    here = {str(job.ref) for pod in view.pods_on[node.name] if pod.placed and (job := view.workload_of(pod))}
    return {
        "node": node.name,
        "state": overview.states(view)(node),
        "ignored": node.ignored,
        "repair": overview.repair_of(node),
        "driver": record.inventory.driver,
        "faults": [
            overview.fault_of(node, fault, view.now)
            | {"heldBy": [holder.pod for holder in record.holders.get(fault.device, ())]}
            for fault in record.faults
        ],
        "gpus": [
            {name: getattr(gpu, name) for name in ("index", "device", "uuid", "serial", "model")}
            for gpu in record.inventory.gpus
        ],
        "jobsHit": [
            {"workload": name, "state": recovery.outcome or recovery.phase}
            for name, recovery in (*affected, *((restart.job, restart) for restart in restarts))
            if node.name in recovery.nodes
        ],
        "jobsHere": sorted(here),
    }
