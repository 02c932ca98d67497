"""Generated clusters in which nodes are due for maintenance."""

from collections import Counter

import pytest

from backstop_reconciler.recovery import survival
from backstop_reconciler.schedulers.kueue.recovery import room_first
from tests.simulation import judging, maintenance, recipes

SEEDS = range(80)


def play(seed):
    return maintenance.run(recipes.draw(seed, maintenance=True))


def test_no_job_is_stopped_without_room_before_its_deadline():
    tallies = {seed: play(seed) for seed in SEEDS}
    assert [(seed, key) for seed, tally in tallies.items() for key in tally if key in judging.WRONG] == []
    total = sum(tallies.values(), Counter())
    assert min(total["moved before the deadline"], total["left running"]) > 40


@pytest.mark.parametrize(
    ("owner", "name", "careless", "breach"),
    [
        (room_first._Adding, "_book_if_free", lambda self, job, route: not route.parks_now, judging.NO_ROOM),
        (survival, "is_saving", lambda view, workload: False, judging.OLD_CHECKPOINT),
    ],
    ids=["the wait for the borrowers", "the wait for the old pods"],
)
def test_the_judge_notices_a_wait_that_is_left_out(monkeypatch, owner, name, careless, breach):
    monkeypatch.setattr(owner, name, careless)
    assert any(breach in play(seed) for seed in SEEDS)
