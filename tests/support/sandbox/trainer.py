"""The example trainer as a sandbox job, and what its pods have logged."""

import shutil
from typing import NamedTuple

import yaml

from backstop_sandbox.objects import QUEUE_LABEL
from backstop_sandbox.programs import RUNS
from tests.support.project import ROOT

FOLDER = ROOT / "docs" / "jobs" / "trainer"
STEP_SECONDS = 0.2


class Line(NamedTuple):
    at: float
    what: str
    step: int


class Trainer:
    """The manifest is the example's, with loopback in place of its Service and a shared folder for its volume."""

    def __init__(self, world, name, queue, *flags, nodes=2, grace=30, launch=None):
        """`launch` has other arguments for torchrun."""
        self._world, self.name = world, name
        _, self.job = yaml.safe_load_all((FOLDER / "job.yaml").read_text())
        self.job["metadata"] = {"name": name, "namespace": "default", "labels": {QUEUE_LABEL: queue}}
        spec = self.job["spec"]
        spec |= {"parallelism": nodes, "completions": nodes}
        spec["template"]["metadata"] = {"annotations": {RUNS: "true"}}
        pod = spec["template"]["spec"]
        [container] = pod["containers"]
        del pod["volumes"], container["volumeMounts"]
        pod["terminationGracePeriodSeconds"] = grace
        env = {"FIRST_POD": "127.0.0.1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(grace)}
        env |= {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(bool(launch))),
        }
        container["env"] = [{"name": key, "value": value} for key, value in env.items()]
        torchrun, _, *static, script = container["command"]
        container["command"] = [torchrun, f"--nnodes={nodes}", *(launch or static), script, *flags]
        shutil.copy(FOLDER / script, world.box.programs.folder(name))

    def lines(self):
        logs = self._world.box.programs.folder(self.name).parent.glob(f"{self.name}-[0-9]-*.log")
        rows = (line.split() for log in logs for line in log.read_text().splitlines())
        ours = (row for row in rows if len(row) == 3 and row[1] in ("step", "saved", "loaded"))
        return sorted(Line(float(at), what, int(step)) for at, what, step in ours)

    def steps(self):
        return [line.step for line in self.lines() if line.what == "step"]

    def runs(self):
        """The lines of each start, which begin with the one that names its checkpoint."""
        found = []
        for line in self.lines():
            found += [[]] if line.what == "loaded" else []
            found[-1].append(line)
        return found

    async def reaches(self, step, seconds=120):
        await self._world.until(f"step {step}", lambda: step in self.steps(), seconds)

    def has_caught_up(self):
        """Whether it has been started again, and has gone past the last step from before that."""
        *earlier, last = self.runs()
        return bool(earlier) and last[-1].step > max(line.step for run in earlier for line in run)

    async def retries(self):
        job = await self._world.kube.get(f"/apis/batch/v1/namespaces/default/jobs/{self.name}")
        return job["status"].get("failed", 0)
