"""Repairs by the real agent and reconciler, of simulated machines."""

import json

import pytest
import yaml

from backstop_core import names, repair_labels
from backstop_core.api import MERGE, STRATEGIC
from backstop_core.kube import ApiError, Kube
from backstop_core.notices import Ref
from backstop_reconciler.model.actions import Verify
from backstop_reconciler.repair import verification
from backstop_sandbox import manifests
from backstop_sandbox.objects import job, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import preferring
from tests.support.sandbox.repairs import AUTO, NODE, is_back, needs_a_person, with_neighbour
from tests.support.sandbox.world import CHART, helm


async def test_a_reboot_waits_for_the_neighbour_and_a_reset_does_not(world):
    await world.start(*queue("standard", 32), settings=AUTO, operator=True)
    await world.forget_history()
    machine = world.box.machines[NODE]

    await with_neighbour(world, 119)

    await world.until("the return", lambda: is_back(world))
    assert (machine.host.asked, len(world.seen.pods("neighbour"))) == (["reset"], 1)

    await world.box.fail(NODE, 6, 79)

    await world.until("the hold", lambda: world.seen.held() == {"standard": 6})
    await world.until("the wait", lambda: "reboot waits for default/neighbour-" in world.repair(NODE).why)
    assert "reboot waits for default/neighbour-" in await world.cli("status", status=1)
    assert await world.box.measure(f'node_repair{{node="{NODE}",phase="waiting"}}') == 1
    assert (machine.host.asked, len(world.seen.pods("neighbour"))) == (["reset"], 1)
    await machine.kubelet.end(*world.uids("neighbour"), 0)
    await world.until("the second return", lambda: is_back(world))
    assert (machine.host.asked, machine.lost_pods, world.evicted()) == (["reset", "reboot"], [], [])

    async def steps():
        found = sorted(await world.incidents(), key=lambda incident: incident["startedAt"])[-1]
        return "endedAt" in found and [step["phase"] for step in found["repairs"]]

    await world.until("the incident to end", steps)
    assert list(dict.fromkeys(await steps())) == ["waiting", "repairing", "verifying", "returned"]


@pytest.mark.parametrize(
    ("xid", "behaviours", "asked", "why"),
    [
        (119, {"reset": "fails"}, ["reset", "reboot"], ""),
        (119, {"reset": "hangs", "reboot": "fails"}, ["reset", "reboot"], "systemd did not agree to reboot"),
        (119, {"reset": "no-cure", "reboot": "no-cure"}, ["reset", "reboot", "reboot"], "has had 2 reboots already"),
    ],
    ids=["a failed reset", "a hung reset and a failed reboot", "a fault that outlives all"],
)
@pytest.mark.long_except("a failed reset")
async def test_one_step_up_and_then_a_person(world, xid, behaviours, asked, why):
    hangs = {"resetTimeout": "3s"} if behaviours["reset"] == "hangs" else {}
    await world.start(*queue("standard", 32), settings={"repair": AUTO["repair"] | hangs}, operator=True)
    host = world.box.machines[NODE].host
    host.behaviours |= behaviours

    await world.box.fail(NODE, 7, xid)

    if why:
        assert why in await needs_a_person(world)
    else:
        await world.until("the return", lambda: is_back(world))
    assert host.asked == asked
    await world.finish()


async def test_neither_the_settings_nor_an_annotation_can_make_an_agent_repair(world):
    await world.start(*queue("standard", 32), settings=AUTO)
    world.tampered.add(NODE)
    world.box.may_repair = False
    try:
        await world.box.start_agent(NODE)
    finally:
        world.box.may_repair = True
    await world.until("the new agent", lambda: not world.record(NODE).may_repair)

    await world.box.fail(NODE, 7, 119)

    assert "not installed with agent.allowRepair" in await needs_a_person(world)
    forged = {"version": 1, "phase": "repairing", "since": 1, "phaseSince": 1, "action": "reboot", "by": "auto"}
    notes = {names.REPAIR_ANNOTATION: json.dumps(forged | {"bootId": world.record(NODE).boot_id})}
    await world.kube.patch(f"/api/v1/nodes/{NODE}", {"metadata": {"annotations": notes}})
    await world.until(
        "it to be overruled", lambda: (found := world.repair(NODE)).since == 1 and found.phase == "needs-person"
    )
    assert (world.box.machines[NODE].host.asked, world.record(NODE).attempt) == ([], None)


async def test_a_remediator_is_asked_once_the_neighbour_has_been_moved(world):
    await world.start(
        *queue("standard", 32), settings={"repair": {"mode": "request", "startAfter": "0s", "drainAfter": "0s"}}
    )
    await world.run(job("neighbour", "standard", gpus=2, pod=preferring(NODE)))
    assert world.seen.nodes_of("neighbour") == [NODE]

    def asked():
        return condition(world.seen.node(NODE), names.REPAIR_CONDITION)

    await world.box.fail(NODE, 7, 79)

    await world.until("the request", asked)
    assert (asked()["reason"], world.box.machines[NODE].kubelet.running) == ("RebootNeeded", {})
    assert "being emptied for its repair" in await world.told("neighbour", "Requeued")
    await world.runs("neighbour", 1)
    await world.box.repair(NODE)
    await world.until("the return", lambda: is_back(world) and not asked())
    assert world.box.machines[NODE].host.asked == []

    await world.box.fail(NODE, 7, 79)
    await world.until("a second request", asked)
    await world.box.processes.stop("reconciler")
    await world.mend(NODE)
    assert not asked(), "clear withdraws it, also with no reconciler"
    await world.box.start_reconciler()
    await world.finish()


async def test_a_node_returns_only_with_a_pass_for_every_gpu(world):
    await world.start(*queue("standard", 32), nodes=2, settings=AUTO, operator=True)
    flags = "--kube-version=1.34.0", "--set=verification.dcgmImage=dcgm:4", "--show-only=templates/verification.yaml"
    (file := world.folder / "verification.yaml").write_text(
        await helm(world.box, "template", "x", CHART, "--set=settings.mode=enforce", *flags)
    )
    await world.kubectl("apply", "-f", file)
    await world.box.start_reconciler(None, "--verify")
    machine = world.box.machines[NODE]
    try:
        for passing in (8, 7):
            await world.box.fail(NODE, passing - 1, 119)
            if passing == 8:
                await machine.kubelet.end(await its_test(world), 1, "node NotRun no host engine")
                assert "could not test it: no host engine" in await needs_a_person(world)
            test = await its_test(world)
            assert (world.seen.fenced(), world.record(NODE).faults) == ({NODE}, ())
            await machine.kubelet.end(test, 0, "".join(f"{n} Pass\n" for n in range(passing)))
            if passing == 8:
                await world.until("the return", lambda: is_back(world))
        assert f"no pass for {machine.hardware.gpu_address(7)}" in await needs_a_person(world)
    finally:
        await world.kubectl("delete", "-f", file)
        await world.kubectl("delete", "jobs", "--all", "--namespace", names.NAMESPACE)
        await world.box.start_reconciler()
    await world.finish()


async def its_test(world):
    """Waits for the verification's pod, and returns its UID."""

    def running():
        pods = world.box.machines[NODE].kubelet.running.items()
        return [uid for uid, (pod, _) in pods if pod["metadata"]["name"].startswith(names.VERIFICATION)]

    await world.until("the Job", running)
    return running()[0]


OWN_TEMPLATE = {
    "metadata": {"labels": {"team": "gpus"}, "annotations": {"a": "b"}},
    "spec": {
        "serviceAccountName": "tester",
        "initContainers": [{"name": "first", "image": "first", "command": ["a <b> 'c' \\d é"]}],
        "containers": [
            {
                "name": "test",
                "image": "test:1",
                "resources": {"limits": {"cpu": 0.5, "memory": "1024Mi", "nvidia.com/gpu": 8}},
                "env": [
                    {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
                    {"name": "E", "value": ""},
                ],
                "ports": [{"containerPort": 80}],
                "livenessProbe": {"httpGet": {"port": 80}},
                "securityContext": {"runAsUser": 0, "allowPrivilegeEscalation": False},
                "stdin": False,
            }
        ],
        "volumes": [{"name": "c", "configMap": {"name": "c"}}, {"name": "e", "emptyDir": {"sizeLimit": "1024Mi"}}],
    },
}


async def test_the_policy_follows_ones_own_template_through_an_uninstall(world):
    await world.start()
    (values := world.folder / "own.json").write_text(json.dumps({"verification": {"podTemplate": OWN_TEMPLATE}}))
    flags = "--kube-version=1.34.0", "--set=settings.mode=enforce", "--show-only=templates/verification.yaml"
    file = world.folder / "verification.yaml"
    for chosen in ("--set=verification.dcgmImage=dcgm:4", f"--values={values}"):
        file.write_text(await helm(world.box, "template", "x", CHART, chosen, *flags))
        assert "param" not in "".join(line for line in file.read_text().splitlines() if not line.startswith("#"))
        await world.kubectl("apply", "-f", file)
        try:
            await confined(world)
        finally:
            await world.kubectl("delete", "-f", file)


async def confined(world):
    """The right to make that Job gives the reconciler nothing more."""
    template = (await world.kube.get(manifests.path("v1", "PodTemplate", names.NAMESPACE, names.VERIFICATION)))[
        "template"
    ]
    changes = {
        "an image": lambda pod, job: pod["initContainers"][0].update(image="other"),
        "a command": lambda pod, job: pod["containers"][0].update(command=["sh"]),
        "an account": lambda pod, job: pod.update(serviceAccountName="gpu-backstop-agent"),
        "a volume": lambda pod, job: pod["volumes"].append({"name": "root", "hostPath": {"path": "/"}}),
        "the host's processes": lambda pod, job: pod.update(hostPID=True),
        "a field left out": lambda pod, job: pod.pop("automountServiceAccountToken"),
        "a label": lambda pod, job: job["spec"]["template"].update(metadata={"labels": {"app": "x"}}),
        "an annotation": lambda pod, job: job["spec"]["template"].update(metadata={"annotations": {"a": "c"}}),
        "the log's path": lambda pod, job: pod["containers"][0].update(terminationMessagePath="/etc/shadow"),
        "a privilege": lambda pod, job: pod["containers"][0]["securityContext"].pop("allowPrivilegeEscalation"),
        "more pods": lambda pod, job: job["spec"].update(parallelism=9),
        "no label": lambda pod, job: job["metadata"].pop("labels"),
        "a name": lambda pod, job: job["metadata"].update(name="other"),
    }
    async with await Kube.connect(await world.account("reconciler")) as kube:

        async def refusal(change=None, namespace=names.NAMESPACE):
            body = json.loads(
                json.dumps(
                    verification.job(
                        Verify(Ref("batch/v1", "Job", "", f"{names.VERIFICATION}-x", ""), NODE, 60), template
                    )
                )
            )
            if change:
                change(body["spec"]["template"]["spec"], body)
            try:
                await kube.request("POST", manifests.path("batch/v1", "Job", namespace), body, query={"dryRun": "All"})
            except ApiError as error:
                return error.status
            return None

        async def is_in_force():
            return not await refusal() and await refusal(changes["an image"])

        await world.until("the policy", is_in_force)
        assert {what: await refusal(change) for what, change in changes.items()} == dict.fromkeys(changes, 403)
        assert await refusal(namespace="default") == 403
        with pytest.raises(ApiError, match="only the condition GPURepairRequested"):
            await kube.patch(
                f"/api/v1/nodes/{NODE}/status",
                {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
                STRATEGIC,
            )


@pytest.mark.parametrize("cloud", repair_labels.CLOUD_REBOOTS)
@pytest.mark.long
async def test_a_clouds_label_asks_for_the_reboot(world, cloud):
    await world.start(*queue("standard", 32), settings={"repair": {"mode": "request", "startAfter": "0s"}})
    world.tampered.add(NODE)
    key, value, at_rest = repair_labels.CLOUD_REBOOTS[cloud]

    async def installs(chosen):
        values = f"--set=settings.mode=enforce,reconciler.rebootBy={chosen}"
        flags = "--kube-version=1.34.0", "--show-only=templates/reconciler/rbac.yaml"
        rendered = yaml.safe_load_all(await helm(world.box, "template", "x", CHART, values, *flags))
        [policy] = [
            item for item in rendered if "variables" in item.get("spec", {}) and "-nodes" in item["metadata"]["name"]
        ]
        path = f"/apis/{policy['apiVersion']}/validatingadmissionpolicies/{policy['metadata']['name']}"
        await world.kube.request(
            "PATCH", path, {"spec": policy["spec"]}, query={"fieldManager": "helm"}, content_type=MERGE
        )
        await world.box.start_reconciler(None, *([f"--reboot-by={chosen}"] if chosen else []))

    await installs(cloud)
    await world.box.fail(NODE, 7, 79)

    await world.until("the label", lambda: world.seen.node(NODE)["metadata"]["labels"].get(key) == value)
    await installs("")
    await world.box.repair(NODE)
    await world.until("the return", lambda: is_back(world))
    assert world.seen.node(NODE)["metadata"]["labels"].get(key) == at_rest
