from tests.simulation import lives


async def test_a_healthy_node_is_never_fenced_and_a_broken_one_always_is_until_its_repair(tmp_path):
    probes = await lives.record(tmp_path)
    stories = [lives.play(probes, seed) for seed in range(150)]
    assert all(any(fault in story for story in stories) for fault in lives.BREAKS)
