"""Rewrites the tables in docs/ that come from the code. `make docs` runs it, and a test catches drift."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from backstop_agent.metrics import AgentMetrics
from backstop_agent.network import log as network_log
from backstop_agent.network import ports
from backstop_agent.nvidia import activity, xids
from backstop_core.monitoring import Metrics
from backstop_core.settings import Settings
from backstop_core.xid_table import XIDS, Xid
from backstop_reconciler.fleet import maintenance_presets, monitor_presets
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model.findings import CODES
from backstop_reconciler.schedulers.kueue.recovery.stages import STAGES

BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def keys(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    values = section.model_dump(mode="json", by_alias=True)
    for name, field in type(section).model_fields.items():
        if isinstance(inner := getattr(section, name), BaseModel):
            yield from keys(inner, f"{prefix}{field.alias}.")
        else:
            default = values[str(field.alias)]
            choices = (
                re.findall(r"(?<!class )'(\w+)'", str(field.annotation)) if "Literal" in str(field.annotation) else []
            )
            words = f" Values: {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            shown = default if isinstance(default, str) else json.dumps(default)
            yield f"`{prefix}{field.alias}`", f"`{shown}`", f"{field.description}{words}"


def metrics(service: Metrics) -> str:
    rows = ((f"`{name}`", kind, ", ".join(labels), meaning) for name, kind, labels, meaning in service.described)
    return table(("Metric", "Type", "Labels", "Meaning"), rows)


def _severity(rule: Xid | xids.Action) -> str:
    return f"{rule.severity}, fences" if rule.closes_node else rule.severity


def xid_rows() -> Iterator[tuple[str, str, str]]:
    numbers: dict[Xid, list[str]] = {}
    for number, xid in sorted(XIDS.items()):
        numbers.setdefault(xid, []).append(str(number))
    return ((", ".join(found), _severity(xid), xid.meaning) for xid, found in numbers.items())


def nic_rows() -> Iterator[tuple[str, ...]]:
    return ((f"`{name}`", f"`{p}`", *rest) for name, rules in network_log.BY_DRIVER.items() for p, *rest in rules)


def preset_rows() -> Iterator[tuple[str, ...]]:
    for name, preset in sorted(monitor_presets.presets({}).items()):
        groups = itertools.groupby(preset.conditions, lambda rule: (rule.status, rule.reasons, rule.severity))
        for (status, reasons, severity), alike in groups:
            named = dict.fromkeys("a mild Xid" if re.search(r"XID\d", reason) else f"`{reason}`" for reason in reasons)
            when = f"{status}, for {' or '.join(named)}" if named else status
            yield f"`{name}`", ", ".join(f"`{rule.type}`" for rule in alike), when, severity
        for rule in preset.labels:
            yield f"`{name}`", f"The label `{rule.key}`", ", ".join(f"`{v}`" for v in rule.values), rule.severity


def signal_rows() -> Iterator[tuple[str, ...]]:
    for name, preset in maintenance_presets.PRESETS.items():
        for noun, rules in zip(("Condition", "Label", "Taint", "Annotation"), preset, strict=True):
            for rule in rules:
                key, values = (rule.type, rule.messages) if noun == "Condition" else (rule.key, rule.values)
                means = rule.means + (", once cordoned" if rule.when_cordoned else "")
                yield f"`{name}`", f"{noun} `{key}`", ", ".join(f"`{value}`" for value in values) or "Any", means


def stage_rows() -> Iterator[tuple[str, ...]]:
    for stage, row in STAGES.items():
        yield f"`{stage.name}`", stage.value, row.reserves.value, ", ".join(f"`{step.__name__}`" for step in row.steps)


def tables() -> dict[str, str]:
    actions = ((value, _severity(a), a.meaning) for value, a in xids.ACTIONS.items())
    return {
        "xids": table(("Xid", "Severity", "Meaning"), xid_rows()),
        "activity": table(
            ("Condition", "Limit", "From"),
            ((limit.meaning, f"{round(limit.value, 2):,.12g}", limit.origin) for limit in activity.LIMITS.values()),
        ),
        "actions": table(("Action", "Severity", "Meaning"), actions),
        "nics": table(("Driver", "Message", "Severity", "Reason"), nic_rows()),
        "presets": table(("Preset", "Condition or label", "Bad when", "Severity"), preset_rows()),
        "signals": table(("Preset", "Signal", "Value or message", "Means"), signal_rows()),
        "counters": table(
            ("Counter", "Allowed rise an hour"), ((f"`{c}`", n) for c, n in ports.ERRORS_PER_HOUR.items())
        ),
        "findings": table(("Code", "Severity", "Meaning"), ((f"`{code}`", *rest) for code, rest in CODES.items())),
        "stages": table(("Stage", "When", "Quota reserved for the job", "Steps"), stage_rows()),
        "agent_metrics": metrics(AgentMetrics()),
        "reconciler_metrics": metrics(ReconcilerMetrics()),
        "settings": table(("Key", "Default", "Meaning"), keys(Settings())),
    }


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    made = tables()
    return {
        page: BLOCK.sub(lambda match: match[1] + made[match[2]] + match[3], page.read_text())
        for page in sorted(Path(__file__).parent.rglob("*.md"))
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
