"""A small trainer that loses no step when it is told to stop. Start it with torchrun, as job.yaml does.

It saves every so many steps, and on SIGTERM. The model is a toy on the CPU: for GPUs, use the backend nccl.
"""

import argparse
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

STOPPED = 128 + signal.SIGTERM
"""Never exit with 0 before the work is done, or a Job counts the pod as finished."""
PEER_SECONDS = 2
"""How long a rank that has saved for another's sake waits for its own SIGTERM."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/latest.pt"))
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--hung-after", type=float, default=2, help="seconds; keep it well above the time of one step")
parser.add_argument("--step-seconds", type=float, default=0.2, help="stands for the work of a real model")
parser.add_argument("--save-seconds", type=float, default=0, help="stands for the size of a real model")
options = parser.parse_args()
told_to_stop, saving = threading.Event(), threading.Event()


def listen():
    """A signal handler would not run while a collective hangs on a dead rank, so a thread waits for the signal."""
    signal.sigwait({signal.SIGTERM})
    told_to_stop.set()
    if not saving.wait(options.hung_after):
        os._exit(STOPPED)


# Threads inherit the mask, so this comes before PyTorch starts any.
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
threading.Thread(target=listen, daemon=True).start()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def say(what):
    if dist.get_rank() == 0:
        print(f"{time.time():.3f} {what}", flush=True)


def save(state):
    """The rename is atomic, so a save that is cut short leaves the last checkpoint whole."""
    saving.set()
    if dist.get_rank() == 0:
        options.checkpoint.parent.mkdir(exist_ok=True)
        torch.save(state, unfinished := options.checkpoint.with_suffix(".tmp"))
        time.sleep(options.save_seconds)
        unfinished.replace(options.checkpoint)
    dist.barrier()
    saving.clear()
    say(f"saved {state['step']}")


def any_rank_must_stop():
    """Every rank must save at the same step, whichever of them has had the signal."""
    flag = torch.tensor(int(told_to_stop.is_set()))
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def main():
    dist.init_process_group("gloo", timeout=timedelta(minutes=10))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), 0
    if options.checkpoint.exists():
        state = torch.load(options.checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    say(f"loaded {step}")
    while step < options.steps:
        batch = torch.randn(32, 16)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
        optimizer.step()
        time.sleep(options.step_seconds)
        stops, step = any_rank_must_stop(), step + 1
        say(f"step {step}")
        if stops or step % options.save_every == 0 or step == options.steps:
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
        # A rank that was not told to stop goes on. If it exited, its pod would spend one of the Job's retries.
        if stops and told_to_stop.wait(PEER_SECONDS):
            sys.exit(STOPPED)
    dist.destroy_process_group()


main()
