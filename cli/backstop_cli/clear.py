"""`clear`."""

from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options


def clear(
    node: options.Node,
    force: Annotated[
        bool, typer.Option("--force", help="Forget every fault, also one that a check still finds.")
    ] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """End a drill or a declared fault, or declare a node repaired.

    A node that is declared repaired returns without verification.

    Exit 1 if a fault or a repair still keeps the node out of service.
    """
    import asyncio

    raise typer.Exit(asyncio.run(_clear(node, force, kubeconfig, context)))


async def _clear(node: str, force: bool, kubeconfig: Path | None, context: str | None) -> int:
    from backstop_agent.commands import clear as clear_command
    from backstop_core.kube import Kube
    from backstop_core.text import printable

    async with await Kube.connect(kubeconfig, context) as kube:
        done = await clear_command.clear(kube, node, force)
    for fault in done.forgotten:
        print(printable(f"{'Ended' if fault.is_ordered else 'Forgot'} {fault.device}: {fault.message}", 400))
    for fault in done.remaining:
        print(printable(f"Remains {fault.device}: {fault.message}", 400))
    if done.repair:
        print(printable(f"Its repair goes on: {done.repair}", 700))
    is_out = done.is_fenced or any(fault.wants_fence for fault in done.remaining)
    print(f"node/{node} {'is still fenced' if done.is_fenced else 'is still faulty' if is_out else 'is cleared'}.")
    if is_out and done.ended_orders:
        print(f"Once it is repaired, it returns by itself, or with: gpu-backstop clear {node}")
    elif done.remaining and not done.ended_orders:
        print("A check still finds what remains. To forget that too, as for a card that is gone for good, add --force.")
    return int(is_out)
