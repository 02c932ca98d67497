import asyncio
import json

import pytest

from backstop_core.kube import ApiError
from backstop_core.notices import Ref
from backstop_reconciler.cluster import applier
from backstop_reconciler.cluster.cache import CONFIGMAPS, KUEUE_PATH, Cache
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model.actions import AddHold, Advance, Evict, EvictPod, Plan, SaveState
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.queueing import FlavorResource, Hold, Queue
from backstop_reconciler.model.stored import STATE_CONFIGMAP, Recovery, State
from backstop_sandbox.objects import kueue_object
from tests.support.stub_kube import StubKube, in_background, until

HOLD = AddHold("hold", Hold("q", {FlavorResource("gpu", "nvidia.com/gpu"): 8}), Queue("q"), "why")
STATE = f"{CONFIGMAPS}/{STATE_CONFIGMAP}"


class Rig(list):
    """It is also the list of the Events that were posted."""

    post = list.append
    is_paused = False

    def __init__(self):
        self.kube = StubKube(*(kueue_object("Workload", name, {"active": True}, "default") for name in "ab"))
        self.cache = Cache(self.kube, lambda urgent: None, "", "")
        self.applier = applier.Applier(self.kube, self.cache, self, ReconcilerMetrics(), lambda: self.is_paused)
        self.apply = self.applier.apply

    def stop(self, name):
        workload = next(
            w for w in self.cache.mirrors["kueue.x-k8s.io", "Workload"].items.values() if w.ref.name == name
        )
        return Advance(workload, Recovery(1, "requeuing"), False)

    def inactive(self):
        return sorted(
            w.ref.name for w in self.cache.mirrors["kueue.x-k8s.io", "Workload"].items.values() if not w.active
        )

    def hang(self, ending):
        """Returns the paths that were tried, and the event that lets them through."""
        tried, release = [], asyncio.Event()

        async def hang(method, path):
            if path.endswith(ending):
                tried.append(path)
                await release.wait()

        self.kube.before_write = hang
        return tried, release


@pytest.fixture
async def rig():
    made = Rig()
    async with in_background(made.cache.run()):
        await until("the cache", lambda: made.cache.tried)
        yield made
        made.applier.cancel()


async def test_a_hold_is_made_and_admitted_before_the_job_is_stopped(rig):
    await rig.apply(Plan(holds=((HOLD,),), after_holds=((rig.stop("a"),),)))
    assert [f"{method} {path.removeprefix(f'{KUEUE_PATH}/namespaces/')}" for method, path in rig.kube.writes] == [
        "POST gpu-backstop/localqueues",
        "POST gpu-backstop/workloads",
        "PATCH gpu-backstop/workloads/hold/status",
        "PATCH gpu-backstop/workloads/hold",
        "PATCH gpu-backstop/workloads/hold/status",
        "PATCH default/workloads/a",
    ]
    assert [notice.reason for notice in rig] == ["Held"]


async def test_if_a_hold_fails_only_what_does_not_need_it_goes_on(rig):
    async def refuse(method, path):
        if method == "POST":
            raise ApiError(500, "no")

    rig.kube.before_write = refuse
    await rig.apply(Plan(holds=((HOLD,),), after_holds=((rig.stop("a"),),), steps=((rig.stop("b"),),)))
    assert rig.inactive() == ["b"]


async def test_a_write_from_an_old_view_changes_nothing_and_ends_its_steps(rig):
    stale = rig.stop("a")
    await rig.kube.patch(f"{KUEUE_PATH}/namespaces/default/workloads/a", {"spec": {"priority": 1}})
    await rig.apply(Plan(steps=((stale, rig.stop("b")),)))
    assert rig.inactive() == []


async def test_a_hung_write_holds_up_no_other_job_and_is_not_sent_twice(rig, monkeypatch):
    monkeypatch.setattr(applier, "PATIENCE_SECONDS", 0.01)
    tried, release = rig.hang("/a")
    await rig.apply(Plan(steps=((rig.stop("a"),),)))
    await rig.apply(Plan(steps=((rig.stop("a"),), (rig.stop("b"),))))
    await until("the other job", lambda: rig.inactive() == ["b"])
    assert len(tried) == 1
    release.set()
    await until("the hung write", lambda: rig.inactive() == ["a", "b"])


async def test_no_job_is_stopped_while_its_hold_hangs(rig, monkeypatch):
    monkeypatch.setattr(applier, "PATIENCE_SECONDS", 0.01)
    _, release = rig.hang("/hold/status")
    for _ in range(2):
        await rig.apply(Plan(holds=((HOLD,),), after_holds=((rig.stop("a"),),)))
    release.set()
    await until("the hold", lambda: rig)
    assert rig.inactive() == []


@pytest.mark.parametrize("seen", [True, False], ids=["the watch has brought it", "it has not"])
async def test_a_late_save_does_not_overwrite_a_newer_state(rig, seen):
    first, newer = State(1, breaker_from=1.0), '{"version":1,"breakerFrom":3.0}'
    await rig.apply(Plan(steps=((SaveState(first, State(1)),),)))
    rig.kube.put({**rig.kube.find(STATE), "data": {"state.json": newer}}, "/api/v1/configmaps", tell=seen)
    await until("the watch", lambda: (rig.cache.snapshot().state != first) == seen)
    await rig.apply(Plan(steps=((SaveState(State(1, breaker_from=2.0), first),),)))
    assert rig.kube.find(STATE)["data"]["state.json"] == newer


async def test_the_state_is_saved_again_and_again(rig):
    for at in (1.0, 2.0, 3.0):
        await rig.apply(Plan(steps=((SaveState(State(1, breaker_from=at), rig.cache.snapshot().state),),)))
    assert json.loads(rig.kube.find(STATE)["data"]["state.json"])["breakerFrom"] == 3


async def test_the_eviction_is_guarded_by_the_version_that_the_record_left(rig):
    record = rig.stop("a")
    await rig.apply(Plan(steps=((record, Evict(record.workload, "Evicted by gpu-backstop")),)))
    assert [w.ref.name for w in rig.cache.mirrors["kueue.x-k8s.io", "Workload"].items.values() if w.our_eviction] == [
        "a"
    ]


async def test_a_write_is_not_repeated_before_the_server_allows(rig):
    async def busy(method, path):
        rig.kube.before_write = None
        raise ApiError(409, "busy", retry_after=60)

    rig.kube.before_write = busy
    for _ in range(2):
        await rig.apply(Plan(steps=((rig.stop("a"),),)))
    assert rig.inactive() == []


async def test_conflicts_between_successes_are_not_failures_in_a_row(rig):
    async def conflict(method, path):
        raise ApiError(409, "it has changed")

    for before_write in [conflict, None] * 8:
        rig.kube.before_write, written = before_write, len(rig.kube.writes)
        await rig.apply(Plan(steps=((rig.stop("a"),),)))
        assert len(rig.kube.writes) - written == (before_write is None)
    assert rig == []


async def test_a_pause_stops_a_plan_that_is_being_applied(rig):
    async def pause(method, path):
        rig.is_paused = True

    rig.kube.before_write = pause
    await rig.apply(Plan(steps=((rig.stop("a"), rig.stop("b")),)))
    assert rig.inactive() == ["a"]


@pytest.mark.parametrize(
    ("refused", "sent"),
    [
        (None, ["dry run", "untrack", "evict"]),
        ("dry run", ["dry run", "track"]),
        ("evict", ["dry run", "untrack", "evict", "track"]),
    ],
)
async def test_a_jobs_pod_loses_its_finalizer_only_if_it_is_evicted(rig, monkeypatch, refused, sent):
    seen = []

    async def request(method, path, body, **options):
        text = json.dumps(body)
        kinds = {"dryRun": "dry run", "Eviction": "evict", "$delete": "untrack", "finalizers": "track"}
        seen.append(next(kind for word, kind in kinds.items() if word in text))
        if seen[-1] == refused:
            raise ApiError(429, "a budget forbids it")
        return json.dumps({"metadata": {"name": "p", "uid": "uid", "resourceVersion": "1"}, "spec": {}}).encode()

    monkeypatch.setattr(rig.kube, "request", request)
    pod = Pod("default", "p", "uid", {}, owner=Ref("batch/v1", "Job", "default", "j", "j"))
    await rig.apply(Plan(steps=((EvictPod(pod),),)))
    assert seen == sent
