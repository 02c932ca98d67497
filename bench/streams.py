"""Many agents' streams from one process, each on its own TLS connection, with the agent's own client code.

Run as `python -m bench.streams ADDRESS FOLDER NODES`. The folder has ca.crt and a token named for each node.
"""

import asyncio
import functools
import gc
import resource
import sys
from pathlib import Path

import structlog

from backstop_agent import health, stream
from backstop_core.settings import Settings
from bench import fleet

RAMP_SECONDS = 10


async def main(address, folder, nodes):
    whole = stream.report("", health.Health(fleet.HEALTHY), Settings())

    def report(name):
        whole.node = name
        return type(whole).FromString(whole.SerializeToString())

    async with asyncio.TaskGroup() as tasks:
        for name in (f"node-{index}" for index in range(nodes)):
            client = stream.Stream(stream.Link((address,), folder / "ca.crt", folder / name))
            tasks.create_task(client.run(functools.partial(report, name), lambda granted: None))
            await asyncio.sleep(RAMP_SECONDS / nodes)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    # A collection stops all these agents at once, for up to 1.5 s, and their heartbeats then come in bursts.
    gc.disable()
    asyncio.run(main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
