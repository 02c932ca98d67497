"""`maintain`."""

from typing import Annotated

import typer

from backstop_cli import options
from backstop_core.errors import BackstopError
from backstop_core.text import printable, timestamp


def maintain(
    nodes: options.Nodes = None,
    selector: options.Selector = "",
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What the work is. Job owners can read it.")] = "",
    by: Annotated[
        str,
        typer.Option(metavar="TIME", help="Then jobs are stopped even without room: now, 2h, or 2030-01-31T18:00:00Z."),
    ] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the moves and their cost.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Show progress until the nodes are empty.")] = False,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to --wait. Default: no limit.")] = "0",
    done: Annotated[bool, typer.Option("--done", help="The work is over: give the nodes back.")] = False,
    config: options.ClusterConfig = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Move jobs off nodes for planned work. Room is made first, and each gang then stops as one.

    Exit 1 if a job cannot move now, or with --wait if the nodes are not empty in time.
    """
    import asyncio

    from backstop_cli import maintaining
    from backstop_reconciler.model.maintenance import MAX_REASON, Request

    named = options.require_nodes(nodes, selector)
    if done and (by or wait):
        raise BackstopError("--done takes neither --by nor --wait")
    if dry_run and (wait or done):
        raise BackstopError("--dry-run changes nothing, so it goes with neither --wait nor --done")
    if not (done or (dry_run and not reason) or 0 < len(reason.strip()) <= MAX_REASON):
        raise BackstopError(f"--reason: should have 1 to {MAX_REASON} characters")
    patience = options.seconds("--timeout", timeout)
    request = None if done else Request(reason or "a dry run", _deadline(by))
    call = maintaining.Call(named, selector, config, output == options.Format.JSON)
    raise typer.Exit(asyncio.run(call.run(kubeconfig, context, request, dry_run, patience if wait else None)))


def _deadline(text: str) -> str:
    """A time with no zone is the user's local time."""
    import contextlib
    import time
    from datetime import datetime

    from backstop_core import settings

    if not text:
        return ""
    with contextlib.suppress(ValueError, OverflowError):
        return timestamp(time.time() + settings.seconds("0" if text == "now" else text))
    try:
        shown = timestamp(at := datetime.fromisoformat(text).timestamp())
    except (ValueError, OverflowError) as error:
        raise BackstopError(
            f"--by {printable(text, 60)}: should be now, a duration such as 2h, or a time such as 2030-01-31T18:00:00Z"
        ) from error
    if at < time.time() - 60:
        # A slip in the date must not stop jobs at once.
        raise BackstopError(f"--by {text}: {shown} has passed. To stop the jobs at once, say --by now")
    return shown
