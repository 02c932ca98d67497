"""The three ways in which we move a job: it is broken, it is in the way of a repair, or it is a borrower."""

import json

from backstop_sandbox.objects import GPU, QUEUE_LABEL, job, queue

ROLES = ("broken", "drained", "borrower")
EXIT_CODES = (0, 1, 137, 143)
BORROWING = queue("besteffort", 0, reclaim="Never")
DRAINING = {"repair": {"mode": "request", "startAfter": "0s", "drainAfter": "0s"}}


def pods(world):
    return [pod for pod in world.seen.pods() if pod["metadata"]["labels"].get("app") == "app"]


def uids(world):
    return {pod["metadata"]["uid"] for pod in pods(world)}


async def move(world, item, role, **start):
    """The item has two pods of 8 GPUs with the label app=app. Returns how many of them still run afterwards."""
    # A queue that borrows CPU cannot reclaim, so it is we who stop the borrower.
    owner = queue("standard", 32, cpu=0 if role == "borrower" else 256)
    await world.start(*owner, *BORROWING, settings=DRAINING if role == "drained" else None, **start)
    if role == "borrower":
        await world.run(job("gang", "standard", pods=2))
    text = json.dumps(item).replace(f'"{GPU}": 8', f'"{GPU}": {2 if role == "drained" else 8}')
    item = json.loads(text)
    item["metadata"]["labels"][QUEUE_LABEL] = "besteffort" if role == "borrower" else "standard"
    await world.apply(item)
    await world.until("its pods", lambda: len(pods(world)) == 2)
    before, node = uids(world), max(pods(world), key=lambda pod: pod["metadata"]["name"])["spec"]["nodeName"]

    if role == "borrower":
        await world.fail_under("gang")
        await world.told("gang", "Recovered")
        assert not before <= uids(world)
    else:
        await world.box.fail(node, 7, 79)
        await world.until("it to move", lambda: [p["spec"]["nodeName"] != node for p in pods(world)] == [True] * 2)
    await world.finish()
    await world.until("both its pods", lambda: len(pods(world)) == 2)
    assert await world.events("Shrunk") == []
    return len(uids(world) & before)
