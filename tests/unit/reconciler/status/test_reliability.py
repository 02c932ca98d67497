"""The fleet's figures in the history's summary."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from backstop_reconciler.model.incidents import Incident, PastFault
from backstop_reconciler.status import reliability

START = datetime(2027, 1, 1, tzinfo=UTC)
FLEET = reliability.Fleet({"a": ("H100", 8), "b": ("H100", 8), "c": ("A100", 4)}, spare_quota=8)


def at(hour):
    return START + timedelta(hours=hour)


def incident(node, begins, ends, gpus, kind="gpu", **more):
    fault = PastFault("", at(begins), "d", kind, "failed", "Reason", "")
    spent = {"counted_until": at(begins), "gpu_hours": 0, "idle_gpus": gpus}
    if ends is not None:
        spent = {"counted_until": at(ends), "ended_at": at(ends), "gpu_hours": gpus * (ends - begins)}
        spent["most_idle_gpus"] = gpus
    fixed = {"affected_jobs": 0, "evicted_jobs": 0, "drill": False, "faults": (fault,)}
    return Incident(1, node, at(begins), "", "Reason", **spent | fixed | more)


def test_a_week_by_hand():
    found = [
        incident("a", -10, 10, 8),
        incident("b", 5, 15, 8),
        incident("b", 50, 60, 8, most_idle_gpus=0),
        incident("c", 90, None, 4, kind="nic"),
        incident("a", 20, 80, 8, drill=True),
    ]
    figures = reliability.over(found, FLEET, START, at(100))
    assert (figures["period"]["hours"], figures["availability"]) == (100, 1 - (80 + 80 + 80 + 40) / 2000)
    assert figures["mostDown"] == {"gpus": 16, "at": "2027-01-01T05:00:00Z", "spareQuota": 8}
    assert [tuple(model.values()) for model in figures["models"]] == [
        ("A100", 4, 0, None, None),
        ("H100", 16, 2, 50, 800),
    ]


def test_without_the_nodes_no_figure_is_made_up():
    figures = reliability.over([incident("a", 1, 2, 8)], reliability.Fleet({}), START, at(10))
    assert (figures["availability"], figures["mostDown"]["gpus"], figures["models"]) == (None, None, [])


@pytest.mark.parametrize("seed", range(30))
def test_the_figures_match_a_count_of_every_hour(seed):
    dice, spans = random.Random(seed), []
    for node, (_, gpus) in FLEET.nodes.items():
        times = sorted(dice.sample(range(-30, 100), 2 * dice.randrange(5)))
        spans += [(node, *pair, dice.randint(1, gpus)) for pair in zip(times[::2], times[1::2], strict=True)]
    hourly = [sum(gpus for _, begins, ends, gpus in spans if begins <= hour < ends) for hour in range(100)]
    figures = reliability.over([incident(*span) for span in spans], FLEET, START, at(100))
    assert (figures["availability"], figures["mostDown"]["gpus"]) == (
        pytest.approx(1 - sum(hourly) / 2000),
        max(hourly),
    )
