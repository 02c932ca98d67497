"""What the scheduler makes of its configuration, and the findings about it."""

import difflib
from collections.abc import Iterator

from backstop_core import quantity
from backstop_reconciler.model.findings import Finding
from backstop_reconciler.schedulers.volcano.model import Config, Group, Plugin, Version

ACTIONS = ("enqueue", "allocate", "backfill", "preempt", "reclaim", "shuffle")
GANG_ACTIONS = ("gangreclaim", "gangpreempt")
SWITCHES = ("enableReclaimable", "enablePreemptable", "enablePreemptive", "enableJobStarving", "enableJobEnqueued")
"""The plugins' switches that bear on reclaim."""
DEFAULT_OVERCOMMIT = 1.2
STARVATION_VOTERS = ("gang", "priority", "tdm")
_SOUND_TIER = ("priority", "conformance", "capacity")
_DEFAULT_TIERS = (("priority", "gang", "conformance"), ("overcommit", "drf", "predicates", "proportion", "nodeorder"))


def invalid(config: Config, version: Version) -> str:
    known = ACTIONS + GANG_ACTIONS if version >= (1, 15, 0) else ACTIONS
    if config.error:
        return config.error
    if version >= (1, 14, 0) and (unknown := [action for action in config.actions if action not in known]):
        return f"there is no action named '{unknown[0]}'"
    for tier in config.tiers:
        hierarchical = any(plugin.name == "drf" and plugin.settings.get("enableHierarchy") for plugin in tier)
        if hierarchical and any(plugin.name == "proportion" for plugin in tier):
            return "proportion and hierarchical drf are in one tier"
    return ""


def in_force(config: Config | None, version: Version) -> Config:
    """Volcano replaces an invalid configuration with its built-in one. With none found, we assume it reclaims."""
    if not config:
        return Config("", ("enqueue", "allocate", "reclaim"), (tuple(map(Plugin, _SOUND_TIER)),))
    if not invalid(config, version):
        return config
    tiers = tuple(tuple(map(Plugin, tier)) for tier in _DEFAULT_TIERS)
    return Config(config.name, ("enqueue", "allocate", "backfill"), tiers, invalid(config, version))


def reclaims(config: Config, version: Version) -> bool:
    return "reclaim" in config.actions or ("gangreclaim" in config.actions and version >= (1, 15, 0))


def no_reclaim(config: Config) -> Finding:
    if config.error:
        message = (
            f"The scheduler's configuration is invalid ({config.error}). "
            "A running scheduler keeps the last good one, and a new one has no reclaim"
        )
        return Finding("volcano-config-invalid", config.name, message, "Correct that place")
    message = f"The scheduler's actions are '{', '.join(config.actions)}', so it never reclaims"
    return Finding("volcano-no-reclaim-action", config.name, message, "Add reclaim after allocate")


def obstacle_to_reclaim(config: Config, version: Version) -> Finding | None:
    """What in the configuration keeps every gang from reclaiming."""
    if not reclaims(config, version):
        return no_reclaim(config)
    if "gangreclaim" in config.actions or any(
        plugin.name in STARVATION_VOTERS and plugin.does("enableJobStarving") for plugin in config.plugins()
    ):
        return None
    message = "Neither gang nor priority says when a job starves, and only a starving job reclaims"
    return Finding("volcano-never-starves", config.name, message, "Add the priority plugin")


def misspelt(config: Config) -> Iterator[Finding]:
    for plugin in config.plugins():
        for key in map(str, plugin.settings):
            if key not in SWITCHES and (near := difflib.get_close_matches(key, SWITCHES, n=1, cutoff=0.9)):
                message = f"The scheduler silently ignores {key} on {plugin.name}"
                yield Finding("volcano-unknown-switch", config.name, message, f"Write {near[0]}")


def gang_veto(config: Config, victim: Group) -> Iterator[Finding]:
    fix = "Set enableReclaimable: false on gang, and keep conformance and capacity in one tier"
    message = (
        f"The gang plugin keeps the {victim.min_member} minimum pods of {victim.workload.ref}, "
        "and no later tier offers victims"
    )
    yield Finding("volcano-gang-veto", config.name, message, fix)
    if (gang := config.plugin("gang")) and not gang.does("enablePreemptable"):
        message = "The gang plugin has enablePreemptable: false, which does not affect reclaim"
        yield Finding("volcano-wrong-switch", config.name, message, "Write enableReclaimable: false")


def bypassed(config: Config, deciders: tuple[str, ...]) -> tuple[Finding, ...]:
    if deciders != ("conformance",) or not config.plugin("capacity"):
        return ()
    message = "The conformance plugin alone picks victims, so their queues' deserved and guarantee are ignored"
    return (Finding("volcano-deserved-bypassed", config.name, message, "Move capacity into conformance's tier"),)


def overcommit_factor(plugin: Plugin) -> float:
    arguments = plugin.settings.get("arguments")
    factor = arguments.get("overcommit-factor") if isinstance(arguments, dict) else None
    return factor if isinstance(factor, int | float) and factor >= 1 else DEFAULT_OVERCOMMIT


def overcommit_gate(config: Config, group: Group, resource: str, factor: float, used: int, total: int) -> Finding:
    needs, has, all_ = (quantity.show(resource, n) for n in (group.min_resources[resource], used, total))
    message = (
        f"The overcommit plugin keeps {group.workload.ref} from being enqueued: it needs {needs} {resource}, "
        f"and {has} are in use of {factor:g} x {all_}, reclaimable ones included"
    )
    enough = -(-100 * (used + group.min_resources[resource]) // max(total, 1)) / 100
    return Finding(
        "volcano-overcommit-gate", config.name, message, f"Remove overcommit, or set overcommit-factor to {enough:g}"
    )
