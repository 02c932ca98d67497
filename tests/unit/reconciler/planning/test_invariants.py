"""The design's invariants on seeded random clusters, judged with arithmetic of the test's own."""

from collections import Counter
from operator import attrgetter

import pytest

from backstop_reconciler.model.index import Index
from tests.support.planner.trials import Trial

SEEDS = range(400)


def run(seed):
    trial = Trial(seed)
    for turn in range(12):
        if turn == 0 or (turn < 4 and trial.chance.random() < 0.3):
            trial.fail()
        trial.step()
        trial.kueue()
    kept, cluster = trial.cluster.take().index, trial.cluster
    fresh = Index(cluster.pods.values(), cluster.workloads.values(), cluster.owners.values())
    for part in ("workload_of", "node_usage", "queue_members", "demands", "tracked_workloads", "holds"):
        assert getattr(kept, part) == getattr(fresh, part), f"the index's {part} differ from a fresh one's"
    for part in ("nodes_using", "nodes_used_outside"):
        ours, its = ({key: {*groups[key]} for key in groups.keys()} for groups in map(attrgetter(part), (kept, fresh)))  # noqa: SIM118
        assert ours == its, f"the index's {part} differ from a fresh one's"
    for name in trial.cluster.nodes:
        trial.cluster.repair(name)
    trial.cluster.now += 1800
    for _ in range(2):
        trial.cluster.step()
        trial.cluster.evict_stopped()
    assert not any(workload.hold for workload in trial.cluster.workloads.values())
    assert all(trial.cluster.workloads[name].deactivated_by_others for name in trial.cluster.stopped)
    return trial.seen


@pytest.mark.parametrize("first", SEEDS[::100])
def test_invariants(first):
    seen = Counter()
    for seed in range(first, first + 100):
        try:
            seen += run(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(seen[what] for what in ("parked", "requeued", "preempted")) >= 10
