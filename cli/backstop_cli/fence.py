"""`fence`."""

from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options


def fence(
    node: options.Node,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What is wrong. It is recorded on the Node.")],
    gpu: Annotated[str, typer.Option(metavar="ID", help="A UUID, index or PCI address. Only its jobs move.")] = "",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Declare a fault by hand: fence the node and move its jobs. It lasts until `clear`.

    Exit 1 if the node is not fenced, or its jobs are not being moved.
    """
    import asyncio

    raise typer.Exit(asyncio.run(_fence(node, reason, gpu, kubeconfig, context)))


async def _fence(node: str, reason: str, gpu: str, kubeconfig: Path | None, context: str | None) -> int:
    from backstop_agent.commands import fence as fence_command
    from backstop_cli import cluster
    from backstop_core.kube import Kube

    async with await Kube.connect(kubeconfig, context) as kube:
        answered = await fence_command.declare(kube, node, reason, gpu)
        why = await cluster.held_back(kube, node) if answered else ""
    if not answered:
        print(f"node/{node} has the annotation, but no agent or reconciler has acted on it. It is not fenced yet.")
    elif not answered.fence:
        print(f"node/{node} has the fault recorded, but no taint.")
    else:
        print(f"node/{node} is fenced until: gpu-backstop clear {node}")
    if why:
        print(f"Its jobs are not being moved, since {why}")
    return int(not (answered and answered.fence) or bool(why))
