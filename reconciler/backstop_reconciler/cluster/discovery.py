"""What the API server serves."""

from backstop_core.kube import ApiError, Kube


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
