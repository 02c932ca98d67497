"""A loop that misses its cancellation keeps the agent from ending, after SIGTERM or after a bug in another loop."""

import asyncio
import contextlib
import gc
import random
import time

from backstop_agent.pods.kubelet import Kubelet, KubeletError
from backstop_agent.stream import Link, Stream
from backstop_proto import health_pb2 as pb
from backstop_sandbox import pki
from backstop_sandbox.ports import free_port


async def missed_cancellations(step, tries):
    """Repeats `step` in a task that is cancelled at a random moment. Counts how often the step still returned."""
    chance, missed = random.Random(1), []

    async def repeat():
        while not asyncio.current_task().cancelling():
            await step()
        missed.append(True)

    for _ in range(tries):
        task = asyncio.create_task(repeat())
        for _ in range(chance.randrange(1, 150)):
            await asyncio.sleep(0)
            # A busy event loop, in which an answer and the cancellation come together.
            if chance.random() < 0.05:
                time.sleep(0.001)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    # gRPC abandons tasks when a call is cancelled, and they log as they are collected. Keep that out of other tests.
    gc.collect()
    return len(missed)


async def test_while_nvml_answers(prober):
    assert len((await prober.probe(30)).gpus) == 8
    assert await missed_cancellations(lambda: prober.probe(30), 150) == 0


async def test_while_the_kubelet_is_away(tmp_path):
    async def read():
        with contextlib.suppress(KubeletError):
            await kubelet.read(30)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((kubelet := Kubelet(tmp_path / "none", tmp_path)).close)
        assert await missed_cancellations(read, 150) == 0


async def test_while_the_reconciler_is_away(tmp_path):
    pki.write_keys(tmp_path / "keys")
    (tmp_path / "token").write_text("token")
    address = f"127.0.0.1:{free_port()}"
    stream = Stream(Link((address,), tmp_path / "keys" / "ca.crt", tmp_path / "token"))
    assert await missed_cancellations(lambda: stream._converse(address, pb.Report, print), 300) == 0
