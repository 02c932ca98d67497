"""A failure in the sandbox, told as it happens."""

import abc
import asyncio
import functools
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

from rich.console import Console
from rich.text import Text

from backstop_core import faults, names
from backstop_core.text import listed
from backstop_sandbox import manifests, objects, sandbox, tools, waiting
from backstop_sandbox.kubelet import GPU
from backstop_sandbox.observer import Observer, condition, job_name, observing

GANG = "training"
FAILED_GPU, XID = 3, 79


class DemoError(Exception):
    pass


async def run(console: Console | None = None, dra: bool = False, scenario: str = "xid") -> None:
    console, story = console or Console(highlight=False, soft_wrap=True), STORIES[scenario]
    installed = await tools.install()
    folder = Path(tempfile.mkdtemp(prefix="gpu-backstop-demo-"))
    size = f"{sum(story.nodes)} simulated GPUs on {len(story.nodes)} nodes"
    console.print(f"Starting real Kubernetes and real Kueue, with {size}...")
    keep_logs = False
    try:
        async with sandbox.running(installed, folder, story.settings, with_dra=dra) as box, observing(box) as seen:
            await box.add_machines({f"gpu-{index}": gpus for index, gpus in enumerate(story.nodes)})
            await story(console, seen).tell()
    except waiting.WaitError as error:
        keep_logs = True
        raise DemoError(f"{error}. The logs are in {folder}") from error
    finally:
        if not keep_logs:
            shutil.rmtree(folder)


class _Job(NamedTuple):
    queue: str
    pods: int
    gpus: int
    letter: str
    style: str


class _Story(abc.ABC):
    settings: ClassVar[str]
    nodes: ClassVar[tuple[int, ...]]
    """The GPUs of each."""
    jobs: ClassVar[Mapping[str, _Job]]
    step_seconds: ClassVar[float]

    def __init__(self, console: Console, seen: Observer) -> None:
        self._console, self._seen, self._box = console, seen, seen.box
        self._started = 0.0

    @abc.abstractmethod
    async def tell(self) -> None: ...

    async def _fill(self) -> None:
        """The guaranteed queue owns every GPU."""
        queue = objects.dra_queue if self._box.plane.dra else objects.queue
        job = objects.dra_job if self._box.plane.dra else objects.job
        queues = [*queue("guaranteed", sum(self.nodes)), *queue("opportunistic", 0, reclaim="Never")]
        await manifests.apply(self._box.kube, objects.flavor(), *queues)
        # Small pods come last, or they would split the nodes that large ones need.
        for name, spec in sorted(self.jobs.items(), key=lambda entry: -entry[1].gpus):
            await manifests.apply(self._box.kube, job(name, spec.queue, spec.pods, spec.gpus))
            await self._seen.until(f"{name} to start", functools.partial(self._runs, name))

    def _runs(self, job: str) -> bool:
        return len(self._seen.pods(job)) == self.jobs[job].pods

    async def _recovers(self, node: str) -> float:
        """Tells each step as it happens, and returns how long all took."""
        seen = self._seen

        def evicted() -> str:
            verbs = {"Preempted": "Kueue preempts", "Deactivated": "It parks"}
            return ". ".join(f"{verbs[reason]} {job}" for job, reason in seen.evictions if reason in verbs)

        *_, took = await asyncio.gather(
            self._when(seen.held, lambda: f"The reconciler holds the quota of {sum(seen.held().values())} lost GPUs"),
            self._when(lambda: (GANG, "NodeFailures") in seen.evictions, lambda: f"It requeues {GANG}"),
            self._when(evicted, evicted),
            self._when(
                lambda: self._runs(GANG) and node not in seen.nodes_of(GANG),
                lambda: f"{GANG} runs again, on {listed(seen.nodes_of(GANG), len(self.nodes))}",
            ),
        )
        return took

    async def _end(self, took: float) -> None:
        job = await self._box.kube.get(manifests.path("batch/v1", "Job", objects.NAMESPACE, GANG))
        if condition(job, "Failed") or job["status"].get("failed"):
            raise DemoError(f"{GANG} spent a retry")
        self._console.print(f"\nRecovered in {took:.2f} s, with no Job retry spent.", style="bold")

    def _begin(self, text: str) -> None:
        self._console.print()
        self._started = time.monotonic()
        self._line(0, text)

    def _line(self, seconds: float, text: str) -> None:
        self._console.print(Text.assemble((f"  {seconds:6.2f} s  ", "bold"), text))

    async def _when(self, check: Callable[[], object], text: Callable[[], str]) -> float:
        await self._seen.until(f"this step: {text()}", check, self.step_seconds)
        took = time.monotonic() - self._started
        self._line(took, text())
        return took

    def _map(self, title: str) -> None:
        self._console.print(f"\n{title}", style="bold")
        for name, machine in self._box.machines.items():
            running = machine.kubelet.running.values()
            users = {uuid: job_name(pod) for pod, held in running for uuid in held.get(GPU, ())}
            row = Text(f"  {name:{max(map(len, self._box.machines))}}  ")
            for uuid in machine.hardware.uuids:
                broken = uuid in machine.hardware.withdrawn
                job = self.jobs.get(users.get(uuid, ""))
                letter, style = ("X", "bold red") if broken else (job.letter, job.style) if job else (".", "dim")
                row.append(f"{letter} ", style)
            state = "fenced (X is the failed GPU)" if name in self._seen.fenced() else "withdrawn"
            fence = [state] if machine.hardware.withdrawn else []
            self._console.print(row.append(f" {', '.join(sorted(set(users.values())) + fence)}"))


class _Xid(_Story):
    settings = "detection: {pollInterval: 500ms, clearAfter: 2s}\nrepair: {mode: auto, startAfter: 5s}\n"
    nodes = (8,) * 4
    jobs = {
        GANG: _Job("guaranteed", 2, 8, "T", "bold green"),
        "borrower-a": _Job("opportunistic", 1, 8, "a", "cyan"),
        "borrower-b": _Job("opportunistic", 1, 8, "b", "magenta"),
    }
    step_seconds = 30

    async def tell(self) -> None:
        seen = self._seen
        await self._fill()
        self._map("Before: the guaranteed queue owns all 32 GPUs, uses 16 and lends 16")
        node = seen.nodes_of(GANG)[0]
        self._begin(f"GPU {FAILED_GPU} of {node} falls off the bus (Xid {XID}). The node stays Ready.")
        _, _, took = await asyncio.gather(
            self._box.fail(node, FAILED_GPU, XID),
            self._when(seen.fenced, lambda: f"The agent fences {node} with the taint {names.TAINT}"),
            self._recovers(node),
        )
        self._map("After")

        self._begin(f"No one is called. (Here {node} must then be healthy for 2 s; the default is 2 min.)")
        host, waiting_jobs = self._box.machine(node).host, [job for job in self.jobs if not self._runs(job)]
        await asyncio.gather(
            self._when(lambda: host and host.asked, lambda: f"{node} is empty, so its agent reboots it"),
            self._when(lambda: not seen.fenced(), lambda: "The agent lifts the fence"),
            self._when(lambda: not seen.holds(), lambda: "The reconciler releases the hold"),
            self._when(lambda: all(map(self._runs, self.jobs)), lambda: f"{listed(waiting_jobs)} runs again"),
        )
        self._map("Repaired")
        await self._end(took)


class _Withdrawal(_Story):
    settings = ""
    nodes = (*(8,) * 12, 4)
    jobs = {
        GANG: _Job("guaranteed", 6, 8, "T", "bold green"),
        "evaluation": _Job("guaranteed", 1, 2, "E", "bold green"),
        **{f"borrower-{letter}": _Job("opportunistic", 1, 8, letter, "cyan") for letter in "abcdef"},
        "borrower-g": _Job("opportunistic", 1, 2, "g", "cyan"),
    }
    step_seconds = 120

    def _gpus_of(self, queue: str) -> int:
        return sum(len(self._seen.pods(name)) * job.gpus for name, job in self.jobs.items() if job.queue == queue)

    async def tell(self) -> None:
        await self._fill()
        own, lent = self._gpus_of("guaranteed"), self._gpus_of("opportunistic")
        self._map(f"Before: the guaranteed queue owns {sum(self.nodes)} GPUs and uses {own}, and borrowers use {lent}")
        node = self._seen.nodes_of(GANG)[0]
        self._begin(f"The device plugin withdraws all 8 GPUs of {node}. No Xid is logged, and the node stays Ready.")

        def is_recorded() -> bool:
            return faults.WITHHELD in self._seen.node(node)["metadata"]["annotations"][names.HEALTH_ANNOTATION]

        wait = "All settings are the defaults, so the withdrawal must last 60 s"
        _, _, took = await asyncio.gather(
            self._box.fail(node, None, how="withdraw"),
            self._when(is_recorded, lambda: f"The agent finds the plugin live. {wait}"),
            self._recovers(node),
        )
        self._map("After")
        own, lent = self._gpus_of("guaranteed"), self._gpus_of("opportunistic")
        self._console.print(f"\nThe guaranteed queue has its {own} GPUs again, and the borrowers have {lent}.")
        await self._end(took)


STORIES: Mapping[str, type[_Xid | _Withdrawal]] = {"xid": _Xid, "withdraw": _Withdrawal}
