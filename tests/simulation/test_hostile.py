"""Generated clusters in which the backlog races our writes. Each kind of reservation must be seen to matter."""

from collections import Counter

import pytest

from backstop_reconciler.schedulers.kueue.holds.diff import Purpose
from backstop_reconciler.schedulers.kueue.recovery import reservations
from tests.simulation import hostile, judging, recipes

SEEDS = (*range(120), 223, 484, 591)
"""The last three have two gangs that must take turns, which is rare."""
AT_A_DOCUMENTED_LIMIT = {
    66: "surplus quota is not held where another queue's job waits for it",
    110: "nothing is kept for one gang while another of its cohort is on its way to quota",
}
RESERVATIONS = [purpose for purpose in Purpose if purpose is not Purpose.LOST_GPUS]


def play(seed):
    return hostile.run(recipes.draw(seed, hostile=True))


def test_the_backlog_never_takes_a_gangs_room():
    tallies = {seed: play(seed) for seed in SEEDS if seed not in AT_A_DOCUMENTED_LIMIT}
    assert [seed for seed, tally in tallies.items() if judging.OVERTAKEN in tally] == []
    total = sum(tallies.values(), Counter())
    assert min(total["sure room: never overtaken"], total["must wait: never overtaken"]) > 20


@pytest.mark.parametrize("purpose", RESERVATIONS, ids=lambda purpose: purpose.name)
def test_it_does_without_any_one_kind_of_reservation(monkeypatch, purpose):
    wanted = reservations.wanted
    monkeypatch.setattr(reservations, "wanted", lambda *given: (h for h in wanted(*given) if h.purpose is not purpose))
    assert any(judging.OVERTAKEN in play(seed) for seed in SEEDS if seed not in AT_A_DOCUMENTED_LIMIT)
