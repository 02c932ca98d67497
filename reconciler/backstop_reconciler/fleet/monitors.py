"""The faults that other monitors show on a Node, by a condition, a label or a taint."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from backstop_core import faults, names
from backstop_core.settings import MarkRule
from backstop_core.settings import NodeCondition as ConditionRule
from backstop_core.text import listed, printable
from backstop_reconciler.fleet.monitor_presets import Rules, reasons_of, rules_of
from backstop_reconciler.model.kubernetes import Node
from backstop_reconciler.model.view import ClusterView

Rule = ConditionRule | MarkRule


class Sign(NamedTuple):
    """What a Node shows now under one name."""

    name: str
    """The reason of its fault."""
    rule: Rule | None = None
    """The gravest that matches."""
    message: str = ""
    is_bad: bool = False
    """A condition may be bad for a reason that no rule matches."""
    is_unknown: bool = False


def detect(view: ClusterView) -> Iterator[tuple[Node, faults.Fault]]:
    """A monitor's new fault waits for a grant, as an agent's soft sign does."""
    settings = view.settings
    rules = rules_of(settings, settings.monitors.presets)
    without_gpus = rules_of(settings, settings.monitors.gpu_presets)
    bad = frozenset((rule.type, rule.status) for rule in rules.conditions)
    for node in view.node_index.where(_is_concerned, bad, rules.labels, rules.taints):
        before = {fault.reason: fault for fault in node.reported}
        # A monitor of whole machines also runs on those without GPUs, which are none of our business.
        is_ours = bool(before or view.gpus(node.capacity))
        for sign in _signs(node, rules if is_ours else without_gpus):
            if fault := _fault(sign, before.get(sign.name), settings.detection.clear_after, view.now):
                yield node, fault


def _is_concerned(
    node: Node, bad: frozenset[tuple[str, str]], labels: tuple[MarkRule, ...], taints: tuple[MarkRule, ...]
) -> bool:
    """`bad` has the type and status of each condition that a rule is about."""
    if node.reported or any((condition.type, condition.status) in bad for condition in node.conditions):
        return True
    return any(sign.is_bad for sign in _signs(node, Rules((), labels, taints)))


def _signs(node: Node, rules: Rules) -> Iterator[Sign]:
    yield from _of_conditions(node, rules.conditions)
    if rules.labels:
        yield from _of_marks("Label", node.labels.items(), rules.labels)
    if rules.taints:
        yield from _of_marks("Taint", [(taint.key, taint.value) for taint in node.taints], rules.taints)


def _of_conditions(node: Node, rules: Sequence[ConditionRule]) -> Iterator[Sign]:
    for condition in node.conditions:
        its = [rule for rule in rules if rule.type == condition.type]
        if not its or condition.type == names.REPAIR_CONDITION:
            continue
        bad = [rule for rule in its if rule.status == condition.status]
        firsts = (
            next((rule for rule in bad if rule.fits(reason, condition.message)), None)
            for reason in reasons_of(condition)
        )
        message = f"{condition.type} is {condition.status}: {condition.reason} {condition.message}".strip()
        yield Sign(condition.type, _gravest(firsts), message, bool(bad), condition.status == "Unknown")


def _of_marks(noun: str, marks: Iterable[tuple[str, str]], rules: Sequence[MarkRule]) -> Iterator[Sign]:
    """One sign for each key that a rule states, however many labels or taints its wildcard matches.

    There is a sign even if none matches. A monitor removes its mark to say that all is well, so the healthy time
    begins then.
    """
    matched: dict[str, dict[str, MarkRule]] = {rule.key: {} for rule in rules}
    for key, value in marks:
        if first := next((rule for rule in rules if rule.fits(key, value)), None):
            matched[first.key][f"{key}={value}" if value else key] = first
    for key, found in matched.items():
        message = f"It has the {noun.lower()} {listed(sorted(found))}"
        yield Sign(f"{noun}:{key}", _gravest(found.values()), message, bool(found))


def _gravest(rules: Iterable[Rule | None]) -> Rule | None:
    return max((rule for rule in rules if rule), key=lambda rule: faults.RANK[rule.severity], default=None)


def _fault(sign: Sign, before: faults.Fault | None, clear_after: float, now: float) -> faults.Fault | None:
    if before and _goes_on(before, sign):
        return replace(before, repair_evidence="none", ends_at=0)
    if before and before.fences and now < (ends_at := before.ends_at or round(now + clear_after)):
        return replace(before, repair_evidence="seen", ends_at=ends_at)
    if not (rule := sign.rule):
        return None
    failed, message = rule.severity == "failed", printable(sign.message, 300)
    fault = faults.Fault(
        faults.WHOLE_NODE, rule.kind, rule.severity, sign.name, message, round(now, 3), source=faults.MONITOR
    )
    return replace(fault, needs_grant=failed, clears="passing", needs="service" if failed else "")


def _goes_on(fault: faults.Fault, sign: Sign) -> bool:
    """A monitor's latest finding may replace a graver one that still holds, so a fault never gets milder."""
    if sign.is_unknown:
        return True
    if sign.rule and sign.rule.severity == "failed":
        return fault.wants_fence
    has_been_good = bool(fault.ends_at)
    return sign.is_bad and not has_been_good
