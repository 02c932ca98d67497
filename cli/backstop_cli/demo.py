"""`demo`."""

import typer

from backstop_cli.sandbox import Dra, require_extra

INTERRUPTED = 130


def demo(dra: Dra = False) -> None:
    """Fail one simulated GPU under real Kueue, and watch the job recover. Exit 1 if it does not."""
    require_extra()
    from backstop_core.service import run_until_signal
    from backstop_sandbox import demo as story

    try:
        finished = run_until_signal(story.run(dra=dra))
    except story.DemoError as error:
        typer.echo(f"The demo failed: {error}", err=True)
        raise typer.Exit(1) from error
    raise typer.Exit(0 if finished else INTERRUPTED)
