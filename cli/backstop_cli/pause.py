"""`pause` and `resume`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backstop_cli import options

if TYPE_CHECKING:
    from backstop_reconciler.cluster.pausing import Answer

UNCONFIRMED = "but no reconciler has confirmed it. Check with: gpu-backstop status"


def pause(
    free_holds: Annotated[bool, typer.Option("--free-holds", help="Also give back the quota that is held.")] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Stop all action at once, whatever the Nodes' labels say.

    Exit 1 if no reconciler confirms it.
    """
    if not _order(True, free_holds, kubeconfig, context).after:
        print(f"The pause is recorded, {UNCONFIRMED}")
        raise typer.Exit(1)
    kept = "Fences stay, and holds are given back" if free_holds else "Fences and holds stay"
    print(f"Paused. No node is fenced or repaired, and no job is moved. {kept}.")
    print("Jobs that we had stopped go back to their queues. To go on: gpu-backstop resume")


def resume(kubeconfig: options.Kubeconfig = None, context: options.Context = None) -> None:
    """End a pause, and close an open breaker.

    The breaker no longer counts the faults that it has counted so far. Exit 1 if no reconciler confirms it.
    """
    before, after = _order(False, False, kubeconfig, context)
    if not after:
        print(f"The order to resume is recorded, {UNCONFIRMED}")
        raise typer.Exit(1)
    if after.breaker_from is not None:
        print("Resumed, but the breaker is open for faults that came since. To close it, run this again.")
        raise typer.Exit(1)
    closed = " The breaker is closed, so the jobs on the faulty nodes are moved now."
    print(f"Resumed.{closed if before.breaker_from is not None else ''}")


def _order(is_on: bool, frees_holds: bool, kubeconfig: Path | None, context: str | None) -> "Answer":
    import asyncio

    from backstop_core.kube import Kube
    from backstop_reconciler.cluster import pausing

    async def give() -> "Answer":
        async with await Kube.connect(kubeconfig, context) as kube:
            return await pausing.order(kube, is_on, frees_holds)

    return asyncio.run(give())
