"""What is done for a gang with a placement rule that we cannot judge."""

from typing import NamedTuple

from backstop_core import names
from backstop_reconciler.model import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.recovery import survival

CHOICES = ("wait", "requeue")


class Doubt(NamedTuple):
    blocks: bool = False
    """No one may be evicted for the gang."""
    why: str = ""


def doubt(view: ClusterView, workload: Workload, rule: str) -> Doubt:
    """`rule` names what cannot be judged, if anything. Of several annotations, the most cautious counts."""
    if not rule:
        return Doubt()
    owners = (view.index.owners.get(ref.uid) for ref in survival.owners_above(view, workload))
    stated = {workload.when_unsure, *(owner.when_unsure for owner in owners if owner)} - {""}
    annotation = f"the annotation {names.WHEN_UNSURE_ANNOTATION}"
    if wrong := stated.difference(CHOICES):
        blocks, decided = True, f"{annotation} should be wait or requeue, not {min(wrong)[:40]!r}"
    elif stated:
        blocks, decided = "wait" in stated, f"{annotation} overrides recovery.whenUnsure"
    else:
        choice = view.settings.recovery.when_unsure
        blocks, decided = choice == "wait", f"recovery.whenUnsure is {choice}; {annotation} on the job overrides it"
    return Doubt(blocks, f"its pods have {rule}, so it cannot be told whether they would fit ({decided})")
