"""The Job that tests a repaired node, and its verdict."""

import hashlib
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from backstop_core import names
from backstop_core.api import Json
from backstop_core.faults import Gpu
from backstop_core.repairs import RepairRecord
from backstop_core.text import listed, printable
from backstop_reconciler.model.actions import Verify
from backstop_reconciler.model.kubernetes import Pod

KEPT_SECONDS = 86400
"""How long a Job and its log stay after it has ended."""
UNJUDGED: dict[frozenset[tuple[str, str]], Literal["not-run", "skipped"]] = {
    frozenset({("node", "NotRun")}): "not-run",
    frozenset({("node", "Skip")}): "skipped",
}
"""By all that a termination message says, if it judges no GPU."""


def job_name(node: str, record: RepairRecord) -> str:
    """The same for whichever reconciler gets this far, so that only one Job is made."""
    digest = hashlib.sha256(f"{node} {record.phase_since}".encode()).hexdigest()[:12]
    return f"{names.VERIFICATION}-{digest}"


def job(action: Verify, template: Json) -> Json:
    """The admission policy allows no other change to the template than the node."""
    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": max(1, round(action.seconds)),
        "ttlSecondsAfterFinished": KEPT_SECONDS,
        "template": {**template, "spec": {**template["spec"], "nodeName": action.node}},
    }
    return {"metadata": {"name": action.target.name, "labels": {names.VERIFY_LABEL: "true"}}, "spec": spec}


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "not-run", "skipped"]
    why: str = ""


def verdict_of_job(name: str, pods: Iterable[Pod], gpus: Collection[Gpu]) -> Verdict | None:
    """The verdict of this Job's pod, or None if it has no pod among these."""
    return next((verdict(pod, gpus) for pod in pods if pod.verifies and pod.owner and pod.owner.name == name), None)


def verdict(pod: Pod, gpus: Collection[Gpu]) -> Verdict | None:
    """None while the pod runs. For a pass, its termination message must have `GPU Pass` for every GPU."""
    if pod.state not in ("succeeded", "failed"):
        return None
    lines = [words for line in pod.termination_message.splitlines() if (words := line.split())]
    said = {(words[0], words[1]) for words in lines if len(words) > 1}
    if not (pod.has_run or lines):
        return Verdict("not-run", "its pod could not be started")
    outcome = UNJUDGED.get(frozenset(said))
    if outcome == "not-run" or (outcome and pod.state == "succeeded"):
        return Verdict(outcome, printable(" ".join(lines[0][2:]), 300))
    return _verdict_on_gpus(pod, gpus, said, lines)


def _verdict_on_gpus(pod: Pod, gpus: Collection[Gpu], said: set[tuple[str, str]], lines: list[list[str]]) -> Verdict:
    lacking = [gpu.device for gpu in gpus if {result for name, result in said if gpu.is_named(name)} != {"Pass"}]
    others = "; ".join(" ".join(words) for words in lines if words[1:2] != ["Pass"])
    if pod.state == "failed" or lacking or not gpus:
        cause = "its pod failed" if pod.state == "failed" else f"it gave no pass for {listed(lacking) or 'any GPU'}"
        return Verdict("failed", printable(f"{cause}. It said: {others}" if others else cause))
    return Verdict("passed")
