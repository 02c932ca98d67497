"""One tenant can neither hurt another through us nor learn its names, and the reconciler's rights are confined."""

import asyncio
import json

import pytest

from backstop_core import names
from backstop_core.api import JSON, MERGE, STRATEGIC
from backstop_core.kube import ApiError, Kube
from backstop_reconciler.model import incidents
from backstop_sandbox import manifests
from backstop_sandbox.objects import QUEUE_LABEL, job, kueue_object, pod_spec, queue
from backstop_sandbox.sandbox import PROGRAM
from tests.support.objects import bound
from tests.support.sandbox.jobs import IGNORE_DISRUPTION, preferring, replicated
from tests.support.sandbox.roles import BORROWING

SECRETS = {"team-a": "secret-model", "team-b": "private-sweep"}


@pytest.fixture
async def teams(world):
    for team in SECRETS:
        await world.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": team}})
        await world.until(
            "its account", lambda team=team: world.kube.get(f"/api/v1/namespaces/{team}/serviceaccounts/default")
        )
    yield
    for kind in ("deployments", "jobs", "pods", "workloads", "localqueues", "events", "gpujobincidents"):
        for team in SECRETS:
            await world.kubectl("delete", kind, "--all", f"--namespace={team}")


def of_team(team, item):
    return item | {"metadata": item["metadata"] | {"namespace": team}}


async def editor(world, team):
    """The token of an account with the built-in role edit in that namespace."""
    binding = of_team(team, bound("RoleBinding", "edit"))
    binding["subjects"] = [{"kind": "ServiceAccount", "name": "default", "namespace": team}]
    await world.apply(binding)
    return (await world.kubectl("create", "token", "default", f"--namespace={team}")).strip()


@pytest.mark.parametrize("cpu", [0, 256], ids=["parking", "preemption"])
@pytest.mark.long_except("parking")
async def test_no_tenant_reads_another_tenants_names_in_what_we_wrote(world, teams, cpu):
    repair = {"repair": {"mode": "request", "startAfter": "0s"}}
    await world.start(*queue("standard", 32, cpu=cpu), *BORROWING, settings=repair)
    for team, name in (("team-a", "standard"), ("team-b", "besteffort")):
        await world.apply(kueue_object("LocalQueue", name, {"clusterQueue": name}, team))
    marked = {"podFailurePolicy": {"rules": [IGNORE_DISRUPTION]}, "pod": {"grace": 2}}
    await world.run(of_team("team-a", job("secret-model", "standard", pods=2, **marked)))
    await world.run(*(of_team("team-b", job(f"private-sweep-{i}", "besteffort", **marked)) for i in (1, 2)))
    tokens, seen = {team: await editor(world, team) for team in SECRETS}, dict.fromkeys(SECRETS, "")

    node = await world.fail_under("secret-model")

    async def look():
        for team, token in tokens.items():
            async with await Kube.connect(world.box.plane.write_kubeconfig(team, token)) as kube:
                found = [await kube.get(f"/api/v1/namespaces/{team}/{kind}") for kind in ("events", "pods")]
            # Kueue's own Event PreemptedWorkload names its victim.
            items = [i for part in found for i in part["items"] if i.get("reason") != "PreemptedWorkload"]
            items += [w["metadata"] for w in world.seen.workloads.items.values() if w["metadata"]["namespace"] == team]
            seen[team] += json.dumps(items) + await world.box.scrape(token=token) + await world.box.scrape(token="")
        named.append(await world.box.scrape())
        return await world.events("Recovered")

    named = []
    await world.until("the recovery", look)
    await look()
    victim = next(
        w
        for w in world.seen.workloads.items.values()
        if w["metadata"]["name"].startswith("job-private")
        and any(c["type"] == "Evicted" for c in w["status"]["conditions"])
    )
    gang = world.seen.workload("secret-model")["metadata"]["uid"]
    assert ("private-sweep" in seen["team-a"], "secret-model" in seen["team-b"]) == (False, False)
    assert f"Workload {victim['metadata']['uid']} of queue besteffort" in seen["team-a"]
    assert f"Making room for Workload {gang} of queue standard" in seen["team-b"]
    assert f'workload="{gang}"' in seen["team-b"]
    assert 'workload="team-a/secret-model"' in "".join(named)
    # Anyone who may edit the namespace default reads the Events about Nodes.
    waits = await world.events("RepairWaiting", node)
    assert (any("waits for pod " in message for message in waits), "secret-model" in str(waits)) == (True, False)
    await world.finish()


async def as_editor(world, team):
    """Runs commands with the built-in role edit in that namespace. Each gives its exit status and all its output."""
    kubeconfig = world.box.plane.write_kubeconfig(team, await editor(world, team))

    async def run(*arguments):
        command = [*PROGRAM, *arguments, f"--kubeconfig={kubeconfig}", f"--namespace={team}"]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=asyncio.subprocess.STDOUT)
        output, _ = await process.communicate()
        return process.returncode, output.decode()

    return run


async def recorded(world, team, *words):
    async def has_them():
        found = await world.kube.get(manifests.path(incidents.API, incidents.JOBS_KIND, team))
        return any(all(word in json.dumps(item) for word in words) for item in found["items"])

    await world.until(f"{words} in the history of {team}", has_them)


async def test_an_editor_gets_its_own_jobs_story_without_events_and_nothing_of_anothers(world, teams):
    await world.start(*queue("standard", 32), *BORROWING)
    for team, name in (("team-a", "standard"), ("team-b", "besteffort")):
        await world.apply(kueue_object("LocalQueue", name, {"clusterQueue": name}, team))
    await world.run(of_team("team-a", job("own-model", "standard", pods=2)))
    await world.run(of_team("team-b", job("their-sweep", "besteffort", pods=2)))
    owner, borrower = await as_editor(world, "team-a"), await as_editor(world, "team-b")
    node = await world.fail_under("own-model")
    await recorded(world, "team-a", "own-model", "Recovered")
    await recorded(world, "team-b", "their-sweep")
    for team in SECRETS:
        await world.kubectl("delete", "events", "--all", f"--namespace={team}")

    told = [await owner(command, "own-model") for command in ("explain", "history")]
    await world.kubectl("delete", "job", "own-model", "--namespace=team-a", "--cascade=foreground")
    told += [await owner("explain", "job/own-model"), await owner("history")]
    for status, text in told:
        assert status == 0, text
        assert all(words in text for words in (node, "Xid 79", "ran again after", "GPU-hours", "Save checkpoints")), (
            text
        )
        assert ("their-sweep" in text, "team-b" in text) == (False, False)
    status, text = await borrower("explain", "their-sweep")
    assert (status, "more GPUs than its quota" in text) == (0, True), text
    whole = await world.kubectl("get", "gpujobincidents", "--namespace=team-b", "-o", "json")
    assert [word for word in ("own-model", "team-a", "serial") if word in text + whole] == []
    assert (await borrower("history", "--summary"))[0] == 0
    for command in ("history", "explain"):
        for name in ("own-model", "team-a/own-model", "no-such-thing"):
            assert (await borrower(command, name))[0] == 2
    assert "Xid 79" in await world.cli("history", "own-model")
    assert "names neither a node" in await world.cli("history", "no-such-thing", status=2)
    await world.finish()


@pytest.mark.parametrize("queued", [True, False], ids=["in a queue", "in none"])
async def test_the_owner_of_a_deployment_learns_what_hit_it(world, teams, queued):
    await world.start(*queue("standard", 32))
    await world.apply(kueue_object("LocalQueue", "standard", {"clusterQueue": "standard"}, "team-a"))
    server = "server" if queued else "outsider"
    service = of_team("team-a", replicated("Deployment", server))
    if not queued:
        for meta in (service["metadata"], service["spec"]["template"]["metadata"]):
            meta.get("labels", {}).pop(QUEUE_LABEL, None)
    await world.apply(service)
    await world.until("its pods", lambda: len(world.seen.pods(None, "Running")) == 2)
    owner = await as_editor(world, "team-a")
    assert await owner("history", server) == (0, "No incidents.\n")

    await world.box.fail(world.seen.pods(None, "Running")[0]["spec"]["nodeName"])
    await recorded(world, "team-a", f"Deployment/{server}")

    for command, name in (("explain", server), ("history", f"deploy/{server}")):
        status, text = await owner(command, name)
        assert (status, "Xid 79" in text, "What to set" in text) == (0, True, True), text
    assert "Xid 79" in await world.cli("explain", f"deployment/{server}", "-n", "team-a")


async def test_a_borrower_that_wedges_gpus_is_named_moved_no_more_and_opens_no_breaker(world):
    await world.start(*queue("standard", 32), *BORROWING, settings={"breaker": {"nodes": 1}})
    await world.run(job("wedger", "besteffort"))
    await world.fail_under("wedger", 119)
    await world.told("wedger", "Recovered")
    await world.runs("wedger", 1)

    await world.fail_under("wedger", 119)

    assert "Xid 119 has hit it in two runs in a row" in await world.told("wedger", "Suspect")
    series = 'job_suspect{queue="besteffort",workload="default/wedger",xid="119"}'
    await world.until("the metric", lambda: world.measures(series, 1))
    await world.run(job("gang", "standard"))
    await world.fail_under("gang")
    await world.runs("gang", 1)
    assert (world.evicted(), await world.events("BreakerOpen")) == (["gang", "wedger"], [])
    await world.finish()


async def test_the_reconcilers_token_changes_nothing_else_on_pods_workloads_and_checks(world):
    check = kueue_object("AdmissionCheck", "theirs", {"controllerName": "example.com/other"})
    await world.start(*queue("standard", 32), check)
    await world.run(job("gang", "standard", pod=preferring("gpu-0")))
    system = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "dns", "namespace": "kube-system"}}
    await world.apply(system | {"spec": pod_spec(0)})
    name = world.seen.pods("gang")[0]["metadata"]["name"]
    pod, workload = manifests.path("v1", "Pod", "default", name), manifests.path_of(world.seen.workload("gang"))
    conditions = world.seen.workload("gang")["status"]["conditions"]
    mark = {"status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}}

    def eviction(path):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": path.rpartition("/")[2]}}
        return f"{path}/eviction", body, JSON

    allowed = {
        "evict a job's pod": eviction(pod),
        "mark it": (f"{pod}/status", mark, STRATEGIC),
        "take the Job's finalizer off": (pod, {"metadata": {"finalizers": None}}, MERGE),
        "deactivate a Workload": (workload, {"spec": {"active": False}}, MERGE),
    }
    refused = {
        "evict a pod in kube-system": eviction(manifests.path_of(system)),
        "mark a pod in kube-system": (f"{manifests.path_of(system)}/status", mark, STRATEGIC),
        "readiness": (f"{pod}/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}, STRATEGIC),
        "an image": (pod, {"spec": {"containers": [{"name": "main", "image": "other"}]}}, STRATEGIC),
        "a pod's label": (pod, {"metadata": {"labels": {"app": "x"}}}, MERGE),
        "another finalizer": (pod, {"metadata": {"finalizers": ["example.com/x"]}}, STRATEGIC),
        "a priority": (workload, {"spec": {"priority": 9}}, MERGE),
        "a Workload's label": (workload, {"metadata": {"labels": {names.HOLD_LABEL: "true"}}}, MERGE),
        "an admission": (f"{workload}/status", {"status": {"admission": None}}, MERGE),
        "a condition": (f"{workload}/status", {"status": {"conditions": conditions[:1]}}, MERGE),
        "another controller's check": (f"{manifests.path_of(check)}/status", {"status": {"conditions": []}}, MERGE),
    }
    async with await Kube.connect(await world.account("reconciler")) as kube:

        async def answer(path, body, content_type):
            method = "POST" if content_type == JSON else "PATCH"
            try:
                await kube.request(method, path, body, content_type=content_type, query={"dryRun": "All"})
            except ApiError as error:
                return "refused" if "gpu-backstop-reconciler-" in str(error) else str(error)
            return "allowed"

        answers = {what: await answer(*request) for what, request in (allowed | refused).items()}
    await world.kube.request("DELETE", manifests.path_of(system))
    assert answers == dict.fromkeys(allowed, "allowed") | dict.fromkeys(refused, "refused")
