"""`dcgm-verdict`."""

from pathlib import Path
from typing import Annotated

import typer

from backstop_core.text import printable


def dcgm_verdict(
    file: Annotated[Path, typer.Argument(metavar="FILE", hidden=True)],
    exit_code: Annotated[int, typer.Option(metavar="NUMBER", help="That of dcgmi.")] = 0,
) -> None:
    """Say which GPUs passed a run of `dcgmi diag --json`.

    The shipped verification ends with this.
    """
    from backstop_core import documents
    from backstop_reconciler.repair import dcgm

    passed, lines = dcgm.verdicts(documents.read_text(file), exit_code)
    print("\n".join(map(printable, lines)))
    raise typer.Exit(not passed)
