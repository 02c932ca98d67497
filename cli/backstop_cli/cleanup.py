"""`cleanup`."""

from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options
from backstop_core.text import printable


def cleanup(
    wait: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for both services to stop.")] = "20s",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Remove all that we wrote, once both services have stopped.

    It reactivates jobs, cordons failed nodes, lifts our taints, and deletes holds and our queues.
    """
    import asyncio

    asyncio.run(_run(options.seconds("--wait", wait), dry_run, kubeconfig, context))
    print("Nothing was changed." if dry_run else "Done.")


async def _run(wait: float, dry_run: bool, kubeconfig: Path | None, context: str | None) -> None:
    from backstop_core.kube import Kube
    from backstop_reconciler.cluster.cleanup import Cleanup

    async with await Kube.connect(kubeconfig, context) as kube:
        job = Cleanup(kube, lambda line: print(printable(line), flush=True), dry_run)
        if not dry_run:
            await job.wait_for_services(wait)
        await job.run()
