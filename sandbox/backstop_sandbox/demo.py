"""One failure in the sandbox, told as it happens."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from backstop_core import names
from backstop_sandbox import manifests, objects, sandbox, tools, waiting
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.observer import Observer, condition, job_name, observing

SETTINGS = "detection: {pollInterval: 500ms, clearAfter: 2s}\nrepair: {mode: auto, startAfter: 5s}\n"
GANG = "training"
JOBS = {GANG: ("T", "bold green"), "borrower-a": ("a", "cyan"), "borrower-b": ("b", "magenta")}
FAILED_GPU, XID = 3, 79
STEP_SECONDS = 30


class DemoError(Exception):
    pass


async def run(console: Console | None = None, dra: bool = False) -> None:
    console = console or Console(highlight=False, soft_wrap=True)
    installed = await tools.install()
    folder = Path(tempfile.mkdtemp(prefix="gpu-backstop-demo-"))
    console.print("Starting real Kubernetes and real Kueue, with 4 simulated nodes of 8 GPUs...")
    keep_logs = False
    try:
        async with sandbox.running(installed, folder, SETTINGS, with_dra=dra) as box, observing(box) as seen:
            await box.add_machines({f"gpu-{index}": 8 for index in range(4)})
            await _Story(console, seen).tell()
    except waiting.WaitError as error:
        keep_logs = True
        raise DemoError(f"{error}. The logs are in {folder}") from error
    finally:
        if not keep_logs:
            shutil.rmtree(folder)


class _Story:
    def __init__(self, console: Console, seen: Observer) -> None:
        self._console, self._seen, self._box = console, seen, seen.box
        self._started = 0.0

    async def tell(self) -> None:
        seen = self._seen
        await self._fill()
        self._map("Before: the guaranteed queue owns all 32 GPUs, uses 16 and lends 16")
        node = seen.nodes_of(GANG)[0]
        self._begin(f"GPU {FAILED_GPU} of {node} falls off the bus (Xid {XID}). The node stays Ready.")

        def preempted() -> list[str]:
            return [job for job, reason in seen.evictions if reason == "Preempted"]

        _, _, _, _, _, took = await asyncio.gather(
            self._box.fail(node, FAILED_GPU, XID),
            self._when(seen.fenced, lambda: f"The agent fences {node} with the taint {names.TAINT}"),
            self._when(seen.held, lambda: f"The reconciler holds the quota of {sum(seen.held().values())} lost GPUs"),
            self._when(lambda: (GANG, "NodeFailures") in seen.evictions, lambda: f"It requeues {GANG}"),
            self._when(preempted, lambda: f"Kueue preempts {', '.join(preempted())}"),
            self._when(
                lambda: len(seen.nodes_of(GANG)) == 2 and node not in seen.nodes_of(GANG),
                lambda: f"{GANG} runs again, on {' and '.join(seen.nodes_of(GANG))}",
            ),
        )
        self._map("After")
        self._begin(f"No one is called. (Here {node} must then be healthy for 2 s; the default is 2 min.)")
        host = self._box.machine(node).host
        await asyncio.gather(
            self._when(lambda: host and host.asked, lambda: f"{node} is empty, so its agent reboots it"),
            self._when(lambda: not seen.fenced(), lambda: "The agent lifts the fence"),
            self._when(lambda: not seen.holds(), lambda: "The reconciler releases the hold"),
            self._when(lambda: all(map(seen.pods, JOBS)), lambda: f"{', '.join(preempted())} runs again"),
        )
        self._map("Repaired")
        job = await self._box.kube.get(manifests.path("batch/v1", "Job", objects.NAMESPACE, GANG))
        if condition(job, "Failed") or job["status"].get("failed"):
            raise DemoError(f"{GANG} spent a retry")
        self._console.print(f"\nRecovered in {took:.2f} s, with no Job retry spent.", style="bold")

    async def _fill(self) -> None:
        queue = objects.dra_queue if self._box.plane.dra else objects.queue
        job = objects.dra_job if self._box.plane.dra else objects.job
        queues = [*queue("guaranteed", 32), *queue("opportunistic", 0, reclaim="Never")]
        await manifests.apply(self._box.kube, objects.flavor(), *queues)
        for name in JOBS:
            item = job(name, "guaranteed", pods=2) if name == GANG else job(name, "opportunistic")
            await manifests.apply(self._box.kube, item)
        await self._seen.until("the jobs to start", lambda: len(self._seen.pods()) == 4)

    def _begin(self, text: str) -> None:
        self._console.print()
        self._started = time.monotonic()
        self._line(0, text)

    def _line(self, seconds: float, text: str) -> None:
        self._console.print(Text.assemble((f"  {seconds:6.2f} s  ", "bold"), text))

    async def _when(self, check: Callable[[], object], text: Callable[[], str]) -> float:
        await self._seen.until(f"this step: {text()}", check, STEP_SECONDS)
        took = time.monotonic() - self._started
        self._line(took, text())
        return took

    def _map(self, title: str) -> None:
        self._console.print(f"\n{title}", style="bold")
        for name, machine in self._box.machines.items():
            running = machine.kubelet.running.values()
            users = {uuid: job_name(pod) for pod, held in running for uuid in held.get(GPU, ())}
            row = Text(f"  {name}  ")
            for uuid in machine.hardware.uuids:
                broken = uuid in machine.hardware.withdrawn
                letter, style = ("X", "bold red") if broken else JOBS.get(users.get(uuid, ""), (".", "dim"))
                row.append(f"{letter} ", style)
            fence = ["fenced (X is the failed GPU)"] if name in self._seen.fenced() else []
            self._console.print(row.append(f" {', '.join(sorted(set(users.values())) + fence)}"))
