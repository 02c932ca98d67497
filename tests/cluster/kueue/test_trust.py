"""What an agent, or someone with an agent's keys, can and cannot do."""

import asyncio
import contextlib
import json
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from backstop_core import names
from backstop_core.api import STRATEGIC
from backstop_core.kube import ApiError, Kube
from backstop_proto import health_pb2 as pb
from backstop_proto import health_pb2_grpc as rpc
from backstop_reconciler import server
from backstop_reconciler.cluster import election
from backstop_reconciler.trust import certificates, keeper
from backstop_sandbox import manifests
from backstop_sandbox.objects import job, queue
from tests.support.sandbox.jobs import on

Code = grpc.StatusCode


def channel(world):
    authority = grpc.ssl_channel_credentials((world.box.volumes.published / "ca.crt").read_bytes())
    options = [("grpc.ssl_target_name_override", names.SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    return grpc.aio.secure_channel(world.box.addresses["reconciler"], authority, options)


async def send(world, token, *reports, close=True):
    """The status with which the stream ends. A write that meets a refusal hides it, so those expecting one wait."""

    async def written():
        for report in reports:
            yield report
        if not close:
            await asyncio.Future()

    async with channel(world) as open_channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        stream = rpc.NodeHealthStub(open_channel).Watch(written(), metadata=metadata, timeout=30)
        with contextlib.suppress(grpc.RpcError):
            async for _ in stream:
                pass
        return await stream.code()


async def test_the_stream_takes_only_an_agents_word_on_its_own_node(world):
    await world.start(*queue("q", 32))
    await world.run(job("here", "q", pod=on("gpu-0")), job("there", "q", pod=on("gpu-1")))
    await world.until("the streams", lambda: world.measures("agents_connected", 4))
    world.tampered.add("gpu-0")
    await world.box.processes.stop("agent-gpu-0")

    async def token(account="agent", node="gpu-0", audience=names.AUDIENCE):
        return await world.box.plane.token(world.kube, account, node, audience)

    mine, good = pb.Report(node="gpu-0"), await token()
    pods = [f"default/{world.seen.pods(name)[0]['metadata']['name']}" for name in ("here", "there")]
    failure = pb.Report(
        node="gpu-0", faults=[pb.Fault(severity="failed", device="d")], devices=[pb.Device(device="d", pods=pods)]
    )
    before = await world.box.measure('refusals_total{reason="pod"}')
    attempts = {
        "a good token": (good, [mine], Code.OK),
        "no token": (None, [], Code.UNAUTHENTICATED),
        "a forged token": (good[:-8] + "A" * 8, [], Code.UNAUTHENTICATED),
        "a wrong audience": (await token(audience=""), [], Code.UNAUTHENTICATED),
        "no node in the token": (await token(node=""), [], Code.UNAUTHENTICATED),
        "another account": (await token("reconciler"), [], Code.UNAUTHENTICATED),
        "another node's report": (good, [mine, pb.Report(node="gpu-1")], Code.PERMISSION_DENIED),
        "an oversized message": (
            good,
            [pb.Report(node="gpu-0", boot_id="x" * server.MAX_REPORT_BYTES)],
            Code.RESOURCE_EXHAUSTED,
        ),
        "another node's pod": (good, [failure], Code.OK),
    }

    results = {
        name: await send(world, key, *reports, close=code == Code.OK) for name, (key, reports, code) in attempts.items()
    }

    assert results == {name: code for name, (_, _, code) in attempts.items()}
    assert await world.box.measure('refusals_total{reason="pod"}') == before + 1
    assert await send(world, good, *[mine] * 5000) != Code.OK
    assert await world.box.measure('refusals_total{reason="rate"}') == 1
    async with channel(world) as open_channel:
        health = await health_pb2_grpc.HealthStub(open_channel).Check(
            health_pb2.HealthCheckRequest(service=server.SERVICE)
        )
    assert health.status == health.SERVING
    async with grpc.aio.insecure_channel(world.box.addresses["reconciler"], [("grpc.enable_http_proxy", 0)]) as plain:
        assert await rpc.NodeHealthStub(plain).Watch(iter([mine])).code() == Code.UNAVAILABLE
    assert not world.evicted()


def tainted(**taint):
    return {"spec": {"taints": [{"key": names.TAINT, "effect": "NoSchedule", **taint}]}}


FOREIGN = {
    "a label": ("", {"metadata": {"labels": {"pool": "cpu"}}}),
    "a label through the status": ("/status", {"metadata": {"labels": {"new": "x"}}}),
    "an annotation": ("", {"metadata": {"annotations": {"theirs": "x"}}}),
    "a drill": ("", {"metadata": {"annotations": {names.DRILL_ANNOTATION: "{}"}}}),
    "a declared fault": ("", {"metadata": {"annotations": {names.FENCE_ANNOTATION: "x"}}}),
    "all annotations": ("", {"metadata": {"annotations": None}}),
    "a finalizer": ("", {"metadata": {"finalizers": ["example.com/x"]}}),
    "a cordon": ("", {"spec": {"unschedulable": True}}),
    "a taint": ("", tainted(key="theirs")),
    "NoExecute": ("", tainted(effect="NoExecute")),
    "readiness": ("/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
    "allocatable": ("/status", {"status": {"allocatable": {"nvidia.com/gpu": "0"}}}),
}


async def allowed(kube, path, body):
    try:
        await kube.request("PATCH", f"/api/v1/nodes/{path}", body, content_type=STRATEGIC, query={"dryRun": "All"})
    except ApiError as error:
        if "denied request" not in str(error):
            raise
        return False
    return True


async def test_the_policy_confines_the_reconciler_to_our_taint_and_its_own_annotation(world):
    await world.start()
    theirs = {name: body for name, (part, body) in FOREIGN.items() if not part}
    theirs["the agent's record"] = {"metadata": {"annotations": {names.HEALTH_ANNOTATION: "{}"}}}
    async with await Kube.connect(await world.account("reconciler")) as kube:
        assert await allowed(
            kube, "gpu-0", {"metadata": {"annotations": {names.REPORTED_ANNOTATION: "{}"}}, **tainted()}
        )
        assert [name for name, body in theirs.items() if await allowed(kube, "gpu-0", body)] == []


async def test_the_policy_confines_an_agent_to_our_fields_on_its_own_node(world):
    await world.start()
    async with await Kube.connect(await world.account("agent", "gpu-0")) as agent:
        assert await allowed(agent, "gpu-0", tainted())
        assert not await allowed(agent, "gpu-1", tainted())
        assert [name for name, (part, body) in FOREIGN.items() if await allowed(agent, f"gpu-0{part}", body)] == []
    async with await Kube.connect(await world.account("agent")) as nodeless:
        assert not await allowed(nodeless, "gpu-0", tainted())


async def test_the_reconciler_can_neither_edit_nor_delete_a_users_queue(world):
    await world.start(*queue("q", 32))
    path = manifests.path_of(queue("q", 32)[0])
    async with await Kube.connect(await world.account("reconciler")) as kube:
        with pytest.raises(ApiError, match="only its own ClusterQueues"):
            await kube.request("DELETE", path)
        with pytest.raises(ApiError, match="cannot patch"):
            await kube.patch(path, {"spec": {"stopPolicy": "Hold"}})


async def test_the_daemonsets_pod_lands_on_a_fenced_gpu_node_and_its_token_names_that_node(world):
    await world.start()
    label = {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}}
    await world.box.fail("gpu-0", 0, 79)
    await world.until("the fence", world.seen.fenced)

    await world.kube.patch("/api/v1/nodes/gpu-0", label)
    try:
        await world.runs("gpu-backstop-agent", 1)
        [pod] = world.seen.pods()
        bound = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}
        path = f"/api/v1/namespaces/{names.NAMESPACE}/serviceaccounts/gpu-backstop-agent/token"
        reply = await world.kube.request(
            "POST", path, {"spec": {"audiences": [names.AUDIENCE], "boundObjectRef": bound}}
        )
        token = json.loads(reply)["status"]["token"]
        assert await send(world, token, pb.Report(node="gpu-0")) == Code.OK
        assert await send(world, token, pb.Report(node="gpu-1"), close=False) == Code.PERMISSION_DENIED
    finally:
        await world.kube.patch("/api/v1/nodes/gpu-0", {"metadata": {"labels": {"nvidia.com/gpu.present": None}}})
        await world.until("its deletion", lambda: not world.seen.pods())
        await world.kube.request("DELETE", f"/api/v1/namespaces/{names.NAMESPACE}/pods", {"gracePeriodSeconds": 0})


@pytest.mark.long
async def test_renewals_drop_no_fault(world):
    await world.start(settings={"reconciler": {"certificateLifetime": "3s"}})

    async def expiry():
        return await world.box.measure("certificate_expiry_timestamp_seconds")

    async def renewal():
        before = await expiry()

        async def renewed():
            return await expiry() != before

        await world.until("a renewal", renewed)

    await world.until("the streams", lambda: world.measures("agents_connected", 4))
    connections = world.log("agent-gpu-0").count("connected to the reconciler")
    await renewal()
    world.box.machines["gpu-0"].hardware.fail_nic(0)
    await renewal()
    await world.until("the grant on the old stream", lambda: world.seen.fenced() == {"gpu-0"})
    assert world.log("agent-gpu-0").count("connected to the reconciler") == connections
    # By now the certificate that the server started with has expired.
    await renewal()
    await world.box.start_agent("gpu-1")
    world.box.machines["gpu-1"].hardware.fail_nic(0)
    await world.until("the grant on a new stream", lambda: "gpu-1" in world.seen.fenced())
    await world.configure({})


async def test_a_deleted_secret_and_lease_are_made_again_and_agents_follow_the_new_authority(world):
    await world.start(settings={"reconciler": {"leaseDuration": "3s"}})
    published = world.box.volumes.published / "ca.crt"
    before = published.read_bytes()

    for path in (keeper.SECRET, election.LEASE):
        await world.kube.request("DELETE", path)
    await world.configure({})

    await world.until("a new authority", lambda: published.read_bytes() != before)
    await world.until("a new lease", lambda: world.kube.get(election.LEASE))
    await world.box.start_agent("gpu-0")
    world.box.machines["gpu-0"].hardware.fail_nic(0)
    await world.until("a grant on a new stream", world.seen.fenced)


async def test_the_operators_own_certificate(world, tmp_path):
    await world.start()
    files = certificates.renewed({}, 3600, time.time())
    for name in ("ca.crt", "tls.crt", "tls.key"):
        (tmp_path / name).write_bytes(files[name])
    published = world.box.volumes.published / "ca.crt"
    try:
        await world.box.start_reconciler(None, f"--tls-dir={tmp_path}")
        await world.until("its authority to be published", lambda: published.read_bytes() == files["ca.crt"])
        await world.until("the agents", lambda: world.measures("agents_connected", 4))
    finally:
        await world.box.start_reconciler()
    (tmp_path / "tls.key").write_bytes(files["ca.key"])
    assert "not the key of tls.crt" in await world.cli("reconciler", f"--tls-dir={tmp_path}", status=2)
