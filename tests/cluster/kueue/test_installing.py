"""The commands of docs/operate/install.md, against a real API server. No pod runs, so none is asked for."""

import json

import pytest
import yaml

from backstop_core.kube import ApiError
from backstop_reconciler.model import incidents
from backstop_sandbox import manifests, sandbox
from backstop_sandbox.observer import Observer
from tests.support.project import ROOT
from tests.support.sandbox import documented
from tests.support.sandbox.world import CHART, World, helm

NO_PODS = "--set=reconciler.replicas=0"


@pytest.fixture
async def bare(installed, tmp_path):
    async def nothing(box):
        pass

    async with sandbox.running(installed, tmp_path, install=nothing, kueue=False, reconciler=False) as box:
        yield World(box, Observer(box), tmp_path)


async def mode(world):
    found = await world.kube.get("/api/v1/namespaces/gpu-backstop/configmaps/gpu-backstop")
    return yaml.safe_load(found["data"]["config.yaml"])["mode"]


async def test_an_upgrade_keeps_the_mode_and_brings_the_new_images(bare):
    with pytest.raises(AssertionError, match=r"settings\.mode is not set"):
        await helm(bare.box, "install", "gpu-backstop", CHART, "--create-namespace")
    await documented.run(bare.box, "Install", "helm install", f"{NO_PODS} --set image.tag=earlier")

    await documented.run(bare.box, "Upgrade", "helm upgrade")

    images = await bare.kubectl("get", "daemonset,deployment", "-ngpu-backstop", "-ojsonpath={..image}")
    tag = (await documented.call(bare.box, "make", "-sC", ROOT, "tag")).strip()
    assert images.split() == [
        f"registry.example.com/infra/gpu-backstop-{name}:{tag}" for name in ("agent", "reconciler")
    ]
    for stated in ("observe", "enforce"):
        await helm(bare.box, "upgrade", "gpu-backstop", CHART, NO_PODS, f"--set=settings.mode={stated}")
        await helm(bare.box, "upgrade", "gpu-backstop", CHART, NO_PODS)
        assert await mode(bare) == stated
    assert "gpu-backstop-cleanup" in await helm(bare.box, "get", "hooks", "gpu-backstop")


async def test_the_rendered_chart_can_be_applied_again_and_its_deletion_keeps_the_history(bare):
    await documented.run(bare.box, "Without Helm's releases", "kubectl create namespace")
    for tag in ("one", "two"):
        await documented.run(bare.box, "Without Helm's releases", "helm template", f"{NO_PODS} --set image.tag={tag}")
    assert json.loads(await bare.kubectl("get", "jobs", "--all-namespaces", "-ojson"))["items"] == []
    assert await mode(bare) == "observe"

    async def is_guarded():
        try:
            await bare.kube.request(
                "DELETE", manifests.path_of(*manifests.shipped("history/crd.yaml")), {"dryRun": ["All"]}
            )
        except ApiError as error:
            return "holds the history" in str(error)
        return False

    await bare.until("the policy", is_guarded)
    (file := bare.folder / "all.yaml").write_text(
        await helm(bare.box, "template", "x", CHART, "--set=settings.mode=observe")
    )
    with pytest.raises(AssertionError, match="holds the history"):
        await bare.kubectl("delete", "-f", file)
    assert (await bare.kube.get(incidents.PATH))["items"] == []
    assert await bare.kubectl("get", "daemonsets", "--all-namespaces", "-oname") == ""
