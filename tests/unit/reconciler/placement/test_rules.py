"""Rules that tie pods to other pods, to volumes and to a topology. Objects go through the real decoders."""

import dataclasses

import pytest

from backstop_core import names
from backstop_reconciler.cluster.inputs.collector import Collector
from backstop_reconciler.model import decode
from backstop_reconciler.model.index import NOBODY, Index
from backstop_reconciler.model.kubernetes import UNKNOWN_CLAIM, Claim, Node, Taint
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.kueue import decode as kueue
from backstop_sandbox.objects import pod_spec
from tests.support.planner.build import GPU, raw
from tests.support.planner.specs import HOST, ZONE, apart, bound, mounts, near, spread, term

GANG, DB = {"app": "gang"}, {"app": "db"}
SIZE = {GPU: 8, "cpu": 64_000, "pods": 110}


class Site:
    """A node's name is its zone and a number. Nodes in zone x have no zone label."""

    def __init__(self, nodes="a0 a1 b0 b1", fenced=""):
        self.index, self.fleet, self.jobs = Index(), [], {}
        for name in nodes.split():
            labels = {HOST: name, "rack": name[:2]} | ({} if name[0] == "x" else {ZONE: name[0]})
            taints = (Taint(names.TAINT, "gpu"),) if name in fenced.split() else ()
            self.fleet.append(Node(name, name, labels, SIZE, SIZE, taints))

    def pod(self, node, labels, gpus=0, namespace="default", job="", name="", meta=None, **spec):
        name = name or f"p{len(self.index.pods)}"
        metadata = {"name": name, "namespace": namespace, "labels": labels, **(meta or {})}
        metadata["annotations"] = {"kueue.x-k8s.io/workload": job}
        made = decode.pod(raw({"metadata": metadata, "spec": pod_spec(gpus, nodeName=node, **spec)}))
        self.index.put_pod(None, made)
        return made

    def job(self, name, *pod_sets, kind="Job"):
        owner = {"apiVersion": "example/v1", "kind": kind, "name": name, "uid": f"{kind}-{name}", "controller": True}
        item = {"metadata": {"name": name, "namespace": "default", "ownerReferences": [owner]}}
        made = kueue.workload(raw({**item, "spec": {"podSets": pod_sets}}))
        self.index.put_workload(None, dataclasses.replace(made, queue="q"))
        return fit.gang(made, [{}] * len(pod_sets), {})

    def store(self, volume, claim):
        self.index.surroundings.put_volume(None, decode.volume(raw(volume)))
        self.index.surroundings.put_claim(None, decode.claim(raw(claim)))

    def room(self, **options):
        self.index.settle()
        return fit.Room((node for node in self.fleet if not node.fenced), self.index, fleet=self.fleet, **options)

    def seated(self, shapes, leaving=("gang",)):
        """The nodes that the pods get, or None."""
        room = self.room()
        room.evict(leaving)
        fits = room.fits(shapes)
        assert room.seat_all("gang", shapes) == fits
        return " ".join(sorted(room.homes("gang"))) if fits else None


def pods(count, gpus=1, labels=GANG, name="main", topology=None, **spec):
    template = {"metadata": {"labels": labels}, "spec": pod_spec(gpus, **spec)}
    return {"name": name, "count": count, "template": template, "topologyRequest": topology or {}}


MOST = {
    "no rule": ({}, "", 32),
    "apart by host": (apart(term(HOST, GANG)), "", 4),
    "apart by zone": (apart(term(ZONE, GANG)), "", 2),
    "apart by a label that no node has": (apart(term("row", GANG)), "", 32),
    "apart from others": (apart(term(ZONE, DB)), "", 16),
    "apart from others on a fenced node": (apart(term(ZONE, DB)), "a0", 16),
    "apart from another namespace": (apart(term(ZONE, DB, namespaces=["other"])), "", 32),
    "apart from every namespace": (apart(term(ZONE, DB, namespaceSelector={})), "", 16),
    "apart with no selector": (apart({"topologyKey": ZONE}), "", 32),
    "apart by the job's name": (apart(term(HOST, {"job-name": "gang"})), "", 4),
    "apart by its own value": (apart(term(HOST, {}, matchLabelKeys=["batch.kubernetes.io/controller-uid"])), "", 4),
    "apart from other values": (apart(term(ZONE, {}, mismatchLabelKeys=["app"])), "", 16),
    "near others": (near(term(HOST, DB)), "", 8),
    "near others on a fenced node": (near(term(ZONE, DB)), "a0", 8),
    "near no one": (near(term(ZONE, {"app": "absent"})), "", 0),
    "near itself": (near(term(ZONE, GANG)), "a0", 16),
    "near itself by a label that no node has": (near(term("row", GANG)), "", 0),
    "one pod must match all terms": (near(term(ZONE, DB), term(ZONE, GANG)), "", 0),
    "spread evenly": (spread(term(HOST, GANG)), "", 32),
    "a fenced node is a domain": (spread(term(HOST, GANG)), "a0", 3),
    "a wider skew": (spread(term(HOST, GANG, maxSkew=2)), "a0", 6),
    "unless taints are honoured": (spread(term(HOST, GANG, nodeTaintsPolicy="Honor")), "a0", 24),
    "the smaller zone limits the larger": (spread(term(ZONE, GANG)), "a0", 17),
    "too few domains": (spread(term(ZONE, GANG, minDomains=3)), "", 2),
    "only selected nodes are domains": ({**spread(term(ZONE, GANG)), "nodeSelector": {ZONE: "a"}}, "", 16),
    "unless the selector is ignored": (
        {**spread(term(ZONE, GANG, nodeAffinityPolicy="Ignore")), "nodeSelector": {ZONE: "a"}},
        "",
        1,
    ),
    "spread by a label that no node has": (spread(term("row", GANG)), "", 0),
    "an empty selector counts no one": (spread(term(HOST, {})), "a0", 24),
    "ScheduleAnyway": (spread(term(HOST, GANG, whenUnsatisfiable="ScheduleAnyway")), "a0", 24),
    "a shared volume": (mounts("shared"), "", 32),
    "a local volume": (mounts("local"), "", 8),
    "a local volume on a fenced node": (mounts("local"), "a0", 0),
    "a volume with a zone label": (mounts("zonal"), "a0", 16),
    "volumes in different places": (mounts("local", "zonal"), "", 0),
}


def furnished(fenced=""):
    site = Site(fenced=fenced)
    site.pod("a0", DB)
    site.store(*bound("shared"))
    site.store(*bound("local", "a0"))
    site.store(*bound("zonal", labels={"failure-domain.beta.kubernetes.io/zone": "b__c"}))
    return site


@pytest.mark.parametrize(("spec", "fenced", "most"), MOST.values(), ids=MOST)
def test_how_many_pods_fit(spec, fenced, most):
    for count, fits in ((most, True), (most + 1, False)):
        site = furnished(fenced)
        shapes = site.job("gang", pods(count, **spec))
        assert (site.seated(shapes) is not None) == fits
        assert (fit.obstacle(site.room(), shapes) == "") == fits
        assert fit.unknown_rule(site.room(), shapes) == ""


class TestOtherPods:
    def test_their_anti_affinity_keeps_a_plain_gang_out_until_they_are_evicted(self):
        site = Site()
        site.job("guard", pods(1))
        site.pod("a0", DB, job="guard", **apart(term(ZONE, GANG)))
        shapes = site.job("gang", pods(2, 8))
        assert (site.seated(shapes), site.seated(shapes, ["guard"])) == ("b0 b1", "a0 a1")
        room = site.room()
        assert (room.slots("a1", shapes[0]), room.slots("a1", shapes[0], {"guard"})) == (0, 1)

    def test_it_covers_only_their_own_namespace(self):
        site = Site()
        site.pod("a0", DB, namespace="other", **apart(term(ZONE, GANG)))
        assert site.seated(site.job("gang", pods(2, 8))) == "a0 a1"

    @pytest.mark.parametrize(("team", "nodes"), [("red", "b0"), ("blue", "a0")])
    def test_namespaces_are_selected_by_their_labels(self, team, nodes):
        site = Site()
        site.pod("a0", DB, namespace="other")
        shapes = site.job("gang", pods(1, **apart(term(ZONE, DB, namespaceSelector={"matchLabels": {"team": "red"}}))))
        assert "labels of namespaces" in fit.unknown_rule(site.room(), shapes)
        site.index.surroundings.namespaces = {"other": {"team": team}, "default": {"team": "none"}}
        assert (site.seated(shapes), fit.unknown_rule(site.room(), shapes)) == (nodes, "")

    def test_pods_that_were_booked_count_in_both_directions(self):
        site = Site()
        shy, plain = site.job("shy", pods(1, labels=DB, **apart(term(ZONE, GANG)))), site.job("gang", pods(1))
        for first, second in ((shy, plain), (plain, shy)):
            room = site.room()
            room.book("first", first)
            assert room.seat_all("second", second)
            assert (room.homes("first"), room.homes("second")) == ({"a0"}, {"b0"})

    @pytest.mark.parametrize(("rule", "now"), [(apart, False), (spread, True)])
    def test_a_terminating_pod_counts_for_now_but_not_for_spreading(self, rule, now):
        site = Site("a0 a1", fenced="a1")
        site.pod("a0", GANG, meta={"deletionTimestamp": "2026-01-01T00:00:00Z"})
        shapes = site.job("gang", pods(1, **rule(term(HOST, GANG))))
        assert (site.room().fits(shapes), site.room(as_now=True).fits(shapes)) == (True, now)

    def test_a_waiting_pod_takes_a_node_that_an_eviction_elsewhere_opens(self):
        site = Site("a0 a1", fenced="a0")
        site.job("guard", pods(1))
        site.pod("a0", DB, job="guard")
        waiting = site.pod("", {}, 8, **apart(term(ZONE, DB)))
        room = site.room()
        room.line_up([(NOBODY, waiting)])
        assert (len(room.waiting), room.tenancy("a1").used) == (1, {})
        room.evict({"guard"})
        assert (room.waiting, room.tenancy("a1").used[GPU]) == ([], 8)

    def test_the_index_follows_pods_that_come_and_go(self):
        site = Site()
        shapes = site.job("gang", pods(1, **apart(term(ZONE, DB))))
        assert site.seated(shapes) == "a0"
        pod = site.pod("a1", DB, **apart(term(ZONE, GANG)))
        assert site.seated(shapes) == "b0"
        site.index.put_pod(pod, None)
        assert site.seated(shapes) == "a0"


class TestGangsThatStayTogether:
    def test_it_is_sure_only_if_every_zone_that_takes_the_first_pod_takes_all(self):
        site = Site(fenced="a0")
        shapes = site.job("gang", pods(2, 8, **near(term(ZONE, GANG))))
        assert (site.seated(shapes), site.room().fits(shapes, surely=True)) == ("b0 b1", False)
        assert f"first pod in a {ZONE} that has no room for the rest" in fit.why_not(site.room(), shapes)
        site.pod("a1", DB, 1)
        assert site.room().fits(shapes, surely=True)

    def test_workers_follow_their_leader(self):
        site = Site(fenced="a0")
        shapes = site.job("gang", pods(1, 0, DB, "leader"), pods(2, 8, **near(term(ZONE, DB))))
        assert site.seated(shapes) == "b0 b1"

    @pytest.mark.parametrize(
        ("pod_sets", "nodes"),
        [
            ([pods(2, 8, topology={"required": ZONE})], "b00 b01"),
            ([pods(4, 8, topology={"required": ZONE})], "c00 c01 c10 c20"),
            ([pods(5, 8, topology={"required": ZONE})], None),
            ([pods(1, 8, name=name, topology={"required": ZONE}) for name in "xy"], "a00 b00"),
            ([pods(1, 8, name=n, topology={"required": ZONE, "podSetGroupName": "g"}) for n in "xy"], "b00 b01"),
            ([pods(4, 8, topology={"podSetSliceRequiredTopology": "rack", "podSetSliceSize": 2})], "b00 b01 c00 c01"),
            ([pods(6, 8, topology={"podSetSliceRequiredTopology": "rack", "podSetSliceSize": 2})], None),
            (
                [pods(4, 8, topology={"required": ZONE, "podSetSliceRequiredTopology": "rack", "podSetSliceSize": 2})],
                None,
            ),
            (
                [
                    pods(
                        4,
                        8,
                        topology={
                            "podsetSliceRequiredTopologyConstraints": [
                                {"topology": ZONE, "size": 4},
                                {"topology": "rack", "size": 2},
                            ]
                        },
                    )
                ],
                None,
            ),
        ],
    )
    def test_required_topology(self, pod_sets, nodes):
        site = Site("a00 b00 b01 c00 c01 c10 c20 x00")
        shapes = site.job("gang", *pod_sets)
        assert site.seated(shapes) == nodes
        assert ("required topology" in fit.obstacle(site.room(), shapes)) == (nodes is None)


class TestWhatTemplatesLack:
    RULE = apart(term(HOST, {"added": "yes"}))

    def test_labels_come_from_its_pods_and_are_remembered(self):
        site = Site()
        shapes = site.job("gang", pods(2, **self.RULE), kind="Custom")
        assert "the label added" in fit.unknown_rule(site.room(), shapes)
        made = [site.pod(node, {"added": "yes", "index": node}, job="gang", **self.RULE) for node in ("b0", "b1")]
        assert (site.seated(shapes), len(site.room().resolve(shapes))) == ("a0 a1", 1)
        for pod in made:
            site.index.put_pod(pod, None)
        assert (site.seated(shapes), fit.unknown_rule(site.room(), shapes)) == ("a0 a1", "")

    def test_former_pods_are_forgotten_when_succeeded_and_with_their_workload(self):
        site = Site()
        site.job("gang", pods(1))
        for number in range(5):
            pod = site.pod("a0", GANG, job="gang", name=f"try-{number}")
            site.index.settle()
            site.index.put_pod(pod, None)
        assert list(site.index.surroundings.former["gang"]) == ["try-4"]
        site.index.put_workload(site.index.workloads["gang"], None)
        assert site.index.surroundings.former == {}

    def test_a_rule_that_a_webhook_added_is_unknown(self):
        site = Site()
        shapes = site.job("gang", pods(1))
        site.pod("a0", GANG, job="gang", **self.RULE)
        assert "was added after" in fit.unknown_rule(site.room(), shapes)

    @pytest.mark.parametrize(("fenced", "nodes"), [("a0", "a1 b1"), ("b1", None)])
    def test_each_pod_of_a_stateful_set_has_its_own_claim(self, fenced, nodes):
        site = Site(fenced=fenced)
        shapes = site.job("gang", pods(2), kind="StatefulSet")
        for number, node in enumerate(("a1", "b1")):
            site.store(*bound(f"data-gang-{number}", node))
        assert "claims such as data-gang-0" in fit.unknown_rule(site.room(), shapes)
        for number, node in enumerate(("a1", "b1")):
            pod = site.pod(node, GANG, job="gang", name=f"gang-{number}", **mounts(f"data-gang-{number}"))
            site.index.settle()
        site.index.put_pod(pod, None)
        assert (site.seated(shapes), fit.unknown_rule(site.room(), shapes)) == (nodes, "")

    def test_a_stateful_set_with_no_pods_is_unknown_if_claims_cannot_be_read(self):
        site = Site()
        shapes = site.job("gang", pods(2), kind="StatefulSet")
        assert fit.unknown_rule(site.room(), shapes) == ""
        site.index.surroundings.reads_claims = False
        assert "cannot be read" in fit.unknown_rule(site.room(), shapes)

    @pytest.mark.parametrize(("nodes", "unknown"), [((), False), (("a0",), True)])
    def test_an_ephemeral_volume_is_made_anew_like_the_last(self, nodes, unknown):
        site, scratch = Site(fenced="a0"), {"volumes": [{"name": "tmp", "ephemeral": {"volumeClaimTemplate": {}}}]}
        shapes = site.job("gang", pods(1, **scratch))
        site.store(*bound("gang-0-tmp", *nodes))
        pod = site.pod("a0", GANG, job="gang", name="gang-0", **scratch)
        assert (site.seated(shapes), bool(fit.unknown_rule(site.room(), shapes))) == ("a1", unknown)
        site.index.put_pod(pod, None)
        site.index.surroundings.put_claim(site.index.surroundings.claim("default", "gang-0-tmp"), None)
        assert (site.seated(shapes), bool(fit.unknown_rule(site.room(), shapes))) == ("a1", unknown)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"resourceClaims": [{"name": "imex"}]}, UNKNOWN_CLAIM),
        (mounts("absent"), "the claim absent, which is missing or cannot be read"),
        (mounts("loose"), "the claim loose, which is not bound"),
        (mounts("hidden"), "the volume pv-hidden (claim hidden), which is missing or cannot be read"),
    ],
)
def test_what_cannot_be_judged_is_named(spec, words):
    site = Site()
    for name, volume in (("loose", ""), ("hidden", "pv-hidden")):
        site.index.surroundings.put_claim(None, Claim("default", name, name, volume))
    assert fit.unknown_rule(site.room(), site.job("gang", pods(1, **spec))) == words


@pytest.mark.parametrize(
    ("pod_set", "words"),
    [
        (pods(1, **mounts("local")), "its volume pv-local (claim local) can be used only on node a0, which is fenced"),
        (pods(3, 8, **mounts("zonal")), "not with its volume pv-zonal"),
        (pods(4, 8), "even with no other job, healthy nodes have room for 3 of its 4 pods of 8 nvidia.com/gpu"),
        (pods(4, **apart(term(HOST, GANG))), f"not with its required pod anti-affinity on {HOST}"),
        (pods(3, 8, **near(term(ZONE, GANG))), f"not with its required pod affinity on {ZONE}"),
        (pods(4, **spread(term(HOST, GANG))), f"not with its spread constraint on {HOST}, which counts fenced nodes"),
    ],
)
def test_the_obstacle_is_named(pod_set, words):
    site = furnished("a0")
    assert words in fit.obstacle(site.room(), site.job("gang", pod_set))


def test_other_jobs_are_no_obstacle_and_may_be_what_it_needs():
    site = Site()
    site.job("other", pods(4))
    for node in site.fleet:
        site.pod(node.name, DB, 8, job="other", **apart(term(HOST, GANG)))
    for rule in (apart, near):
        shapes = site.job(rule.__name__, pods(4, 8, **rule(term(ZONE, DB))))
        assert (site.seated(shapes), fit.obstacle(site.room(), shapes)) == (None, "")


def test_pods_that_are_alike_share_their_labels_and_rules():
    site = Site()
    first, second = (site.pod("a0", dict(GANG), **apart(term(HOST, GANG))) for _ in range(2))
    assert first.labels is second.labels
    assert first.placement is second.placement


def test_claims_and_volumes_are_read_from_files():
    collector = Collector("default")
    for item in bound("local", "a0"):
        collector.add(item, "file")
    around = collector.subject(live=False).snapshot.index.surroundings
    assert around.volumes[around.claim("default", "local").volume].is_tied
