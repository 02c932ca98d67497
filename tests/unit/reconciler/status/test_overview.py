from backstop_cli import status as command
from backstop_reconciler.schedulers.kueue.view import View
from backstop_reconciler.status import overview as status
from tests.support.planner.build import Cluster


def test_the_map_of_5000_nodes_fits_a_screen_and_hides_no_fence(capsys):
    cluster = Cluster(nodes=5000)
    for name in ("n7", "n4999", *(f"n{1000 + 5 * i}" for i in range(100))):
        cluster.fail(name)

    command.show(status.status(View(cluster.take(), cluster.settings, cluster.now)))

    lines = capsys.readouterr().out.splitlines()
    rows = [line for line in lines if line.startswith("  n")]
    assert len(lines) <= 50
    assert max(map(len, rows)) <= 80
    assert "".join(rows).count("X") == 102
    assert rows[0].split()[:4] == ["n0", "to", "n249", "?X????????"]
    assert "  ... and 82 more; -o json lists all" in lines
