"""A restart in two steps, so that a gang takes from borrowers no more than it has lost.

Volcano's reclaim passes over idle nodes, so a gang that is restarted whole needs a victim for each of its pods. If
only the broken pods go first, the others keep their nodes while reclaim serves those. Then the whole gang restarts,
and all the nodes that it needs are its own.
"""

from collections.abc import Collection

from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.stored import Recovery
from backstop_reconciler.schedulers.volcano.reclaim import Forecast, Forecaster

BINDING_SECONDS = 10
"""A pod that is bound this long after the gang's last pod was made did not merely slip in before it."""


def first_step(forecaster: Forecaster, workload: Workload, broken: Collection[Pod], whole: Forecast) -> Forecast | None:
    """The forecast for the broken pods alone, if that is better than `whole`, the one for a restart in one step."""
    if whole.outcome == "fits" or not forecaster.passes_over_idle_nodes:
        return None
    alone = forecaster.judge_without(workload.uid, broken)
    better = whole.outcome == "blocked" or len(alone.evicted) < len(whole.evicted)
    return alone if alone.outcome == "reclaims" and better else None


def intruders(record: Recovery, own: Collection[Pod], forecast: Forecast) -> list[Pod]:
    """Borrowers' pods that took the gang's nodes while its `own` were made anew, if nothing else keeps it waiting.

    Reclaim may evict them, but will not while the gang's other nodes are idle.
    """
    pods = [victim.pod for victim in forecast.evicted]
    began, ended = int(record.parking_since), max((pod.created for pod in own), default=0) + BINDING_SECONDS
    fits = record.step == 2 and forecast.outcome == "blocked" and all(began <= pod.bound_at <= ended for pod in pods)
    return pods if fits else []
