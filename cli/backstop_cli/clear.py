"""`clear`."""

from pathlib import Path

from backstop_cli import options


def clear(node: options.Node, kubeconfig: options.Kubeconfig = None, context: options.Context = None) -> None:
    """Declare a node repaired: forget its faults and inventory, and lift our taint."""
    import asyncio

    asyncio.run(_clear(node, kubeconfig, context))


async def _clear(node: str, kubeconfig: Path | None, context: str | None) -> None:
    from backstop_agent.node import clearing
    from backstop_core.kube import Kube
    from backstop_core.text import printable

    async with await Kube.connect(kubeconfig, context) as kube:
        forgotten = await clearing.clear(kube, node)
    for fault in forgotten:
        print(printable(f"Forgot {fault.device}: {fault.message}"))
    print(f"node/{node} is cleared. Its agent fences it again if it still sees a fault.")
