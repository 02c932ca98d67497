"""`demo`."""

from enum import StrEnum
from typing import Annotated

import typer

from backstop_cli.sandbox import Dra, require_extra
from backstop_core.errors import BackstopError

INTERRUPTED = 130


class Scenario(StrEnum):
    XID = "xid"
    WITHDRAW = "withdraw"


def demo(
    scenario: Annotated[
        Scenario,
        typer.Option(metavar="|".join(Scenario), help="One GPU logs an Xid, or the device plugin withdraws 8 of 100."),
    ] = Scenario.XID,
    dra: Dra = False,
) -> None:
    """Watch a job recover from a simulated GPU failure.

    It runs on real Kueue. Exit 1 if the job does not recover.
    """
    if dra and scenario == Scenario.WITHDRAW:
        raise BackstopError("--scenario withdraw needs a device plugin, so it does not go with --dra")
    require_extra()
    from backstop_core.service import run_until_signal
    from backstop_sandbox import demo as story

    try:
        finished = run_until_signal(story.run(dra=dra, scenario=scenario))
    except story.DemoError as error:
        typer.echo(f"The demo failed: {error}", err=True)
        raise typer.Exit(1) from error
    raise typer.Exit(0 if finished else INTERRUPTED)
