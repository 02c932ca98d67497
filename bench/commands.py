"""Every command that ends by itself, as a whole process, on small and large clusters and files."""

import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from backstop_sandbox import tools
from backstop_sandbox.control_plane import child_env
from backstop_sandbox.processes import ProcessGroup
from bench import files, fleet
from bench.common import at_most, figure, logs, world_for
from bench.history import add_incidents
from bench.scale import replayed

PROGRAM = Path(sys.executable).with_name("gpu-backstop")
SMALL, MIDDLE, LARGE, FIRST = 10, 500, 5000, 44
"""The nodes from FIRST on begin with whole gangs of two, so even the smallest cluster has some."""
BROKEN, HEALTHY = f"node-{FIRST}", f"node-{FIRST + 2}"
MOST_GROWTH = 12
"""For ten times the input."""
LISTED = "nodes,pods,jobs,workloads,clusterqueues,localqueues,resourceflavors"
ON_A_CLUSTER = {
    "status": ["status"],
    "explain JOB": ["explain", f"j{FIRST}-0"],
    "explain NODE": ["explain", BROKEN],
    "doctor": ["doctor"],
    "history": ["history"],
    "history -o json": ["history", "-o", "json"],
    "history --summary": ["history", "--summary"],
    "drill": ["drill", HEALTHY],
    "maintain --dry-run": ["maintain", HEALTHY, "--reason=bench", "--dry-run"],
}
ORDERS = [["pause"], ["resume"], ["fence", "gpu-0", "--reason=bench"], ["clear", "gpu-0"], ["cleanup", "--dry-run"]]
"""These wait for an answer from a real reconciler or agent, so they run once, in a sandbox."""
ON_FILES = {
    "doctor -f, Workloads as JSON": (["doctor", "-o", "json", "-f"], lambda n: files.dump(n // 5, False), 20_000),
    "doctor -f, Workloads as YAML": (["doctor", "-o", "json", "-f"], lambda n: files.dump(n // 5, True), 20_000),
    "doctor -f, jobs' manifests": (["doctor", "-o", "json", "-f"], files.manifests, 5000),
    "scan --kmsg, lines": (["scan", "--kmsg"], files.kernel_log, 500_000),
}


def timed(*command, runs=3):
    """The median of three runs, or one run if that is long. A command that could not do its work fails the bench."""
    times = []
    while len(times) < runs and sum(times) < 5:
        began = time.monotonic()
        result = subprocess.run(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=child_env(), check=False
        )
        times.append(time.monotonic() - began)
        is_done = result.returncode == 0 or (result.returncode == 1 and command[0] == PROGRAM)
        assert is_done, (command, result.stderr)
        assert b"Traceback" not in result.stderr, result.stderr
    return statistics.median(times)


async def on_a_cluster(nodes, kubectl):
    folder = logs("commands")
    async with ProcessGroup(folder) as processes, replayed(processes, folder, nodes, FIRST) as (kube, config, _):
        await add_incidents(kube, 2 * nodes)
        flag = f"--kubeconfig={config}"
        times = {"status, all well": timed(PROGRAM, "status", flag)}
        await kube.patch(f"/api/v1/nodes/{BROKEN}", fleet.node_patch(FIRST, time.time()))
        times["kubectl"] = timed(kubectl, "get", LISTED, "-A", "-o", "json", flag, f"--cache-dir={folder}/cache")
        return times | {name: timed(PROGRAM, *words, flag) for name, words in ON_A_CLUSTER.items()}


def on_files(folder):
    file = folder / "input"
    yield at_most("--help", timed(PROGRAM, "--help"), "s", 0.3)
    file.write_text("mode: enforce\nrecovery: {maxWait: 1h}\n")
    yield figure("config check", timed(PROGRAM, "config", "check", file), "s")
    tests = [{"name": "memory", "results": [{"entity_id": gpu, "status": "Pass"} for gpu in range(8)]}]
    file.write_text(json.dumps({"DCGM Diagnostic": {"test_categories": [{"category": "Hardware", "tests": tests}]}}))
    yield figure("dcgm-verdict", timed(PROGRAM, "dcgm-verdict", file), "s")
    for name, (words, make, most) in ON_FILES.items():
        times = []
        for size in (most // 500, most // 10, most):
            file.write_text(make(size))
            times.append(timed(PROGRAM, *words, file))
            yield figure(f"{name}: {size:,} in {file.stat().st_size / 2**20:.1f} MiB", times[-1], "s")
        yield at_most(f"{name}: ten times the input", times[2] / times[1], "times", MOST_GROWTH)


async def run(options):
    async with world_for("commands") as world:
        await world.start(nodes=SMALL)
        for words in ORDERS:
            command = PROGRAM, *words, f"--kubeconfig={world.box.plane.kubeconfig}"
            yield figure(f"{words[0]}: {SMALL} nodes", await asyncio.to_thread(timed, *command, runs=1), "s")
    with tempfile.TemporaryDirectory() as folder:
        for row in on_files(Path(folder)):
            yield row
    kubectl = (await tools.install()).bin / "kubectl"
    small, middle, large = [await on_a_cluster(nodes, kubectl) for nodes in (SMALL, MIDDLE, LARGE)]
    for name in small:
        has_goal = name.startswith(("status", "explain"))
        title = f"{name}: {SMALL} nodes"
        yield at_most(title, small[name], "s", 1) if has_goal else figure(title, small[name], "s")
        yield figure(f"{name}: {LARGE:,} nodes", large[name], "s")
        if has_goal:
            yield at_most(f"{name}: {LARGE:,} nodes, to kubectl", large[name] / large["kubectl"], "times", 1)
        if name != "kubectl":
            yield at_most(f"{name}: {LARGE:,} nodes over {MIDDLE}", large[name] / middle[name], "times", MOST_GROWTH)
