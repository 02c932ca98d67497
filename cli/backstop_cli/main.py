"""The commands. Exit 0: fine; 1: it found a problem, or could not tell; 2: bad input or no access."""

import os
import sys
from typing import Annotated

import typer

from backstop_cli import (
    agent,
    cleanup,
    clear,
    config,
    dcgm,
    demo,
    doctor,
    drill,
    explain,
    fence,
    history,
    maintain,
    pause,
    reconciler,
    sandbox,
    scan,
    status,
)
from backstop_core.errors import BackstopError
from backstop_core.text import printable

app = typer.Typer(
    help="Puts guaranteed Kueue jobs back on healthy hardware when a GPU or NIC fails.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # The boxed form of the help shows each flag's Python type.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("gpu-backstop"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


for command in (
    demo.demo,
    scan.scan,
    doctor.doctor,
    status.status,
    explain.explain,
    history.history,
    drill.drill,
    maintain.maintain,
    fence.fence,
    clear.clear,
    pause.pause,
    pause.resume,
    cleanup.cleanup,
    agent.agent,
    reconciler.reconciler,
):
    app.command()(command)
app.command("dcgm-verdict")(dcgm.dcgm_verdict)
app.add_typer(config.app, name="config")
app.add_typer(sandbox.app, name="sandbox")


def main() -> None:
    # gRPC's own log would interleave with ours.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        try:
            app()
        except ModuleNotFoundError as missing:
            if not str(missing.name).startswith("backstop_"):
                raise
            raise BackstopError("this command is not in this image, which holds one service only") from missing
    except* BackstopError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        lines = "\n".join(printable(line, 2000) for line in str(error).split("\n"))
        print(f"gpu-backstop: {lines}", file=sys.stderr)
        sys.exit(2)
