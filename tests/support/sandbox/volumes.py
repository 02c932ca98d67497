"""Puts volumes and their claims into a sandbox."""

import json

from backstop_sandbox import manifests


async def bind(world, volume, claim):
    """The claim comes first and names no volume. In any other way, binding waits for a sweep every 15 s."""
    path, spec = manifests.path_of(claim), {key: value for key, value in claim["spec"].items() if key != "volumeName"}
    made = json.loads(await world.kube.request("POST", path.rpartition("/")[0], {**claim, "spec": spec}))
    owner = {**volume["spec"]["claimRef"], "uid": made["metadata"]["uid"]}
    await manifests.apply(world.kube, {**volume, "spec": {**volume["spec"], "claimRef": owner}})

    async def is_bound():
        return (await world.kube.get(path))["status"].get("phase") == "Bound"

    await world.until(f"{path} to be bound", is_bound)
