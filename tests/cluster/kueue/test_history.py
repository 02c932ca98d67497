"""The history and the scope, on real Kueue."""

import csv
import io
import json

from backstop_core import names
from backstop_sandbox import manifests
from backstop_sandbox.objects import job, queue
from tests.support.sandbox.jobs import BORROWING, preferring, prioritised
from tests.support.sandbox.repairs import ended
from tests.support.sandbox.world import history_refused, without_history


async def full_cluster(world, cpu=256, **settings):
    await world.start(*queue("standard", 32, cpu), *BORROWING, settings=settings)
    await world.run(*(prioritised(job(f"b{i}", "besteffort", pod=preferring(f"gpu-{i + 1}")), i) for i in (1, 2)))
    await world.run(job("gang", "standard", pods=2))


async def names_a_job(world, role):
    """An incident can open a second before it has its jobs."""
    return any(incident.get(role) for incident in await world.incidents())


async def test_a_fault_is_one_incident_that_outlasts_its_events_and_a_later_one_is_another(world):
    await full_cluster(world)
    await world.forget_history()
    lost = 'queue_lost_gpu_seconds_total{cause="affected",queue="standard"}'
    before = await world.box.measure(lost) or 0

    node = await world.fail_under("gang")

    await world.told("gang", "Recovered")
    await world.until("the label", lambda: names.FENCED_LABEL in world.seen.node(node)["metadata"]["labels"])
    assert await world.kubectl("get", "nodes", "-l", names.FENCED_LABEL, "-o", "name") == f"node/{node}\n"
    assert await world.box.measure(f'node_fenced{{node="{node}",repair="reboot"}}') == 1
    await world.until("the victim to be recorded", lambda: names_a_job(world, "evicted"))
    await world.finish(reboot=True)
    await world.until("the incident to end", lambda: ended(world, 1))
    await world.purge_events()
    [incident] = (await world.json("history"))["incidents"]
    assert (incident["node"], incident["affected"], incident["evicted"]) == (node, ["default/gang"], ["default/b1"])
    assert [(fault["xid"], fault["serial"]) for fault in incident["faults"]] == [(79, "165000")]
    assert incident["endedAt"] >= incident["startedAt"]
    assert await world.box.measure(lost) > before
    assert (await world.kubectl("get", "gpuincidents")).splitlines()[1].split()[1:6] == [
        node,
        "Returned",
        "GpuLost",
        "1",
        "1",
    ]

    await world.cli("fence", node, "--reason", "x;=1+1 \N{FIRE}")
    await world.until("a second fence", world.seen.fenced)
    await world.told(node, "GPUFailed")
    await world.until("its record", lambda: world.measures("open_incidents", 1))
    await world.mend(node)
    await world.until("a second incident", lambda: ended(world, 2))
    rows = list(csv.DictReader(io.StringIO(await world.cli("history", node, "--since=1d", "-o", "csv"))))
    assert [row["message"] for row in rows][1] == "Declared by hand: x;'=1+1 \N{FIRE}"
    assert "Preempted" in await world.cli("history", "-n", "default")
    assert f"{node}  2 times" in await world.cli("history", "--summary")

    await world.configure({"history": {"maxIncidents": 1}})
    await world.until("the older one to go", lambda: ended(world, 1))


async def test_recovery_goes_on_and_status_says_why_nothing_is_recorded(world):
    await full_cluster(world)

    async def says(words):
        state = await world.kube.get(manifests.path("v1", "ConfigMap", names.NAMESPACE, "gpu-backstop-state"))
        error = json.loads(state["data"]["state.json"]).get("historyError", "")
        return words in error if words else not error

    for situation, words in ((history_refused, "forbidden"), (without_history, "is not installed")):
        async with situation(world):
            await world.fail_under("gang")
            await world.runs("gang", 2)
            await world.until("the reconciler to say so", lambda words=words: says(words))
            assert words in await world.cli("status", status=1)
            await world.finish()
        await world.until("the recording to go on", lambda: says(""))
        await world.until("full nodes", lambda: len(world.seen.pods()) == 4)


async def test_the_ignore_label_on_a_namespace_and_on_queues(world):
    await full_cluster(world)
    paths = ["/api/v1/namespaces/default", *map(manifests.path_of, queue("standard", 0))]
    for path in paths:
        await world.label(path, names.IGNORE_LABEL, "true")
    await world.box.start_reconciler()

    await world.fail_under("gang")

    assert "its Namespace default" in await world.told("gang", "OptedOut")
    for path, named in zip(paths, ("ClusterQueue standard", "LocalQueue standard"), strict=False):
        await world.label(path, names.IGNORE_LABEL, None)
        assert named in (await world.json("explain", "gang"))["leftAloneBecause"]
    assert world.evicted() == []
    await world.label(paths[2], names.IGNORE_LABEL, None)
    await world.runs("gang", 2)
    await world.finish()


async def test_one_pool_enforces_while_the_rest_observes(world):
    await full_cluster(world, cpu=0, mode="observe")
    await world.forget_history()
    for node in ("gpu-0", "gpu-3"):
        await world.label(f"/api/v1/nodes/{node}", names.MODE_LABEL, "enforce")

    await world.fail_under("b1")

    await world.told("b1", "WouldRequeue")
    assert (world.seen.fenced(), world.seen.holds(), world.evicted()) == (set(), [], [])
    await world.until("the forecast to be recorded", lambda: names_a_job(world, "affected"))
    await world.mend("gpu-2")

    await world.fail_under("gang")

    await world.runs("gang", 2)
    assert (world.seen.fenced(), world.evicted()) == ({"gpu-0"}, ["b2", "gang"]), "b1 is cheaper, but is observed"
    await world.finish()
    await world.until("both to end", lambda: ended(world, 2))
    would = (await world.json("history", "--summary"))["summary"]["enforceWouldHave"]
    assert would == {"fenced": 1, "requeued": 1, "evicted": 0}


async def test_holds_are_shared_spare_a_protected_queue_and_name_their_nodes(world):
    teams = (item for name, gpus in (("a", 6), ("b", 18), ("vip", 8)) for item in queue(name, gpus))
    await world.start(*teams, settings={"recovery": {"protectedQueues": ["vip"]}})

    def named():
        return {hold["metadata"]["annotations"][names.LOST_NODES_ANNOTATION] for hold in world.seen.holds()}

    for node in ("gpu-0", "gpu-1"):
        await world.box.fail(node, 0, 79)

    await world.until("shares by quota", lambda: world.seen.held() == {"a": 4, "b": 12} and named() == {"gpu-0,gpu-1"})
    await world.mend("gpu-0")
    await world.until("smaller shares", lambda: world.seen.held() == {"a": 2, "b": 6} and named() == {"gpu-1"})
    assert "of the quota of ClusterQueue b are held" in await world.told("b", "CarriesHold")
    await world.finish()
