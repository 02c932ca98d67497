"""The real API server and Kueue are the oracle for what `doctor -f` must notice."""

import json
import time
from collections import Counter

import pytest

from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError
from backstop_core.settings import Settings
from backstop_reconciler.cluster.inputs import files
from backstop_reconciler.status import doctor
from backstop_sandbox import manifests
from backstop_sandbox.observer import condition
from tests.support.doctor import breakages


def remarks(items, file):
    file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    try:
        report = doctor.examine(files.collect([file], "default").subject(live=False), Settings(), time.time())
    except BackstopError as error:
        return {str(error)}
    return {f"{finding.code} {finding.object}" for finding in report.findings}


async def verdict(world, items):
    try:
        for item in items:
            path = manifests.path_of(item).rpartition("/")[0]
            await world.kube.request("POST", path, item, query={"fieldValidation": "Strict"})
    except ApiError as error:
        if error.status not in (400, 403, 422):
            raise
        return "refused"
    path = manifests.path_of(next(item for item in items if item["kind"] == "ClusterQueue"))

    async def settled():
        found = await world.kube.get(path)
        reasons = [c["reason"] for c in found.get("status", {}).get("conditions", ())]
        wanted = [f["name"] for group in found["spec"].get("resourceGroups", ()) for f in group["flavors"]]
        # Kueue may see the queue before its flavors.
        early = reasons == ["FlavorNotFound"] and set(wanted) <= {item["metadata"]["name"] for item in items[:2]}
        return reasons and not early

    await world.until("Kueue's verdict", settled)
    return "active" if condition(await world.kube.get(path), "Active") else "inactive"


@pytest.mark.long
async def test_whatever_kueue_refuses_or_leaves_inactive_has_a_finding(world, tmp_path):
    await world.start()
    sound, tally, missed = breakages.sound("sound"), Counter(), []
    assert (await verdict(world, sound), remarks(sound, tmp_path / "sound.json")) == ("active", set())
    for seed in range(120):
        items, what = breakages.broken(seed)
        found, said = await verdict(world, items), remarks(items, tmp_path / "broken.json")
        tally[found] += 1
        if found != "active" and not said:
            missed.append((seed, what, found))
    assert not missed, str(missed)
    assert min(tally[found] for found in ("refused", "inactive", "active")) >= 3
