"""What the API server serves."""

import asyncio
import itertools
import re
from collections.abc import Mapping, Sequence

import structlog

from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError, Kube
from backstop_reconciler.planning import scheduler_list

OLDEST_KUBERNETES = (1, 30)
"""The first with admission policies, and with the node's name in a pod's token."""

log = structlog.get_logger()


async def require_kubernetes(kube: Kube) -> None:
    """Waits for the API server, however long it takes."""
    for attempt in itertools.count():
        try:
            return check_version((await kube.get("/version"))["gitVersion"])
        except ApiError as error:
            if attempt % 30 == 0:
                log.warning("waiting for the API server", cause=str(error))
            await asyncio.sleep(max(1, error.retry_after))


def check_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_KUBERNETES:
        raise BackstopError(
            f"Kubernetes {version} is too old: {'.'.join(map(str, OLDEST_KUBERNETES))} or later is needed"
        )


def schedulers(served: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each scheduler that is installed: why its version is refused, or nothing."""
    found = {}
    for name, scheduler in scheduler_list.SCHEDULERS.items():
        group, _, version = scheduler.api_version.partition("/")
        if group in served:
            needed = f"{scheduler.api_version} ({scheduler.oldest_release} or later)"
            why = f"it serves {', '.join(served[group])}, and {needed} is needed"
            found[name] = "" if version in served[group] else why
    return found


async def groups(kube: Kube) -> dict[str, list[str]]:
    """The versions of each API group."""
    found = (await kube.get("/apis"))["groups"]
    return {group["name"]: [entry["version"] for entry in group["versions"]] for group in found}


async def plural(kube: Kube, api_version: str, kind: str) -> str | None:
    try:
        served = (await kube.get(f"/apis/{api_version}")).get("resources", [])
    except (ApiError, ValueError):
        return None
    return next((r["name"] for r in served if r["kind"] == kind and "/" not in r["name"]), None)
