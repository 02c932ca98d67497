"""Generated racks, judged by an oracle that shares no code with the planner."""

from collections import Counter

from tests.simulation import judging, racks
from tests.support.planner.racks import lent, run


def test_a_gang_takes_sure_room_in_a_rack_and_no_one_is_evicted_in_vain():
    tallies = {seed: run(racks.draw(seed)) for seed in range(150)}
    assert {seed: tally for seed, tally in tallies.items() if tally.keys() & judging.WRONG} == {}
    total = sum(tallies.values(), Counter())
    assert min(total["sure room: came back"], total["no sure room"]) > 20


def test_the_oracle_notices_each_kind_of_breach():
    scene = lent([4, 4], together=3)
    other_rack = [f"on-r1-{number}" for number in range(3)]
    assert judging.MISSED in racks.judge(scene, False, [])
    assert judging.IN_VAIN in racks.judge(scene, True, ["on-r1-0"])
    assert judging.TOO_COSTLY in racks.judge(scene, True, other_rack)
    assert not racks.judge(scene, True, ["on-r0-3"]).keys() & judging.WRONG
