"""The dashboard's queries on a real Prometheus that scrapes the sandbox during a recovery."""

import json
import math

import aiohttp
import pytest

from backstop_sandbox import tools
from backstop_sandbox.control_plane import child_env
from backstop_sandbox.objects import job, queue
from backstop_sandbox.ports import free_port, listens
from deploy import dashboard
from tests.support.sandbox.roles import BORROWING

pytestmark = pytest.mark.long
ONLY_AT_OTHER_TIMES = {"Nodes in repair", "Agents that cannot see"}


@pytest.fixture
async def prometheus(world, tmp_path):
    """Starts it, and returns a function that answers a query with its values by their labels."""
    folder, port = await tools.conda("prometheus", ("prometheus",)), free_port()

    async def query(expr):
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/api/v1/query", params={"query": expr}) as reply:
            found = (await reply.json())["data"]["result"] if reply.status != 503 else []
        return {tuple(row["metric"].values()): float(row["value"][1]) for row in found}

    async def start():
        targets = [world.box.metrics[name] for name in ("reconciler", *(f"agent-{n}" for n in world.box.machines))]
        token = (await world.kubectl("create", "token", "gpu-backstop-scraper", "--namespace=gpu-backstop")).strip()
        scrape = {"job_name": "ours", "static_configs": [{"targets": targets}], "authorization": {"credentials": token}}
        config = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [scrape]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags = [f"--config.file={tmp_path}/config.json", f"--storage.tsdb.path={tmp_path}/data"]
        flags.append(f"--web.listen-address=127.0.0.1:{port}")
        await world.box.processes.start("prometheus", [str(folder / "prometheus"), *flags], child_env())
        await world.until("Prometheus", lambda: listens(port))
        return query

    yield start
    await world.box.processes.stop("prometheus")


async def test_the_panels_show_a_recovery(world, prometheus):
    await world.start(*queue("standard", 32), *BORROWING)
    await world.forget_history()
    await world.box.start_reconciler()
    await world.run(job("gang", "standard", pods=2), job("sweep", "besteffort", pods=2, pod={"grace": 4}))
    query = await prometheus()
    await world.until("a scrape", lambda: query('gpu_backstop_queue_recovery_seconds_count{queue="standard"}'))
    (out_for, idle), (down_for, size) = dashboard.TABLES.values()

    node = await world.fail_under("gang")

    async def shows(column, row, value):
        return (await query(column.expr)).get(row) == value

    await world.until("the gang's row", lambda: shows(size, ("Requeued", "standard", "default/gang"), 16))
    await world.told("gang", "Recovered")
    await world.until("the node's row", lambda: shows(idle, (node, "GpuLost"), 8))

    async def only_the_borrower_is_down():
        return [row[-1] for row in await query(down_for.expr)] == ["default/sweep"]

    await world.until("the gang's row to go", only_the_borrower_is_down)
    assert 3 < (await query(out_for.expr))[node, "GpuLost"] < 60
    for panel in (*dashboard.STATS, *dashboard.GRAPHS):
        values = (await query(panel.expr)).values()
        assert values or panel.title in ONLY_AT_OTHER_TIMES, panel.title
        assert all(map(math.isfinite, values)), panel.title
    phases = next(panel for panel in dashboard.GRAPHS if "each phase" in panel.title)
    assert (await query(phases.expr))["total",] > 3
    await world.finish()
