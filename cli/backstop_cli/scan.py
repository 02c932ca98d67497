"""`scan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backstop_cli import options, printing
from backstop_core.errors import BackstopError

if TYPE_CHECKING:
    from backstop_agent.scan import Scan


def scan(
    kmsg: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Raw kmsg, dmesg, syslog or journal text; - is stdin.")
    ] = None,
    sysfs: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder that stands for /sys.")] = None,
    config: options.Config = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Look once at this machine's GPUs and NICs, or only at the named inputs. Exit 1 if one has failed."""
    import asyncio

    from backstop_agent import scan as scanner
    from backstop_core import repairs, settings_file

    if kmsg and len(kmsg) > 1:
        raise BackstopError("--kmsg takes one log; for several, pipe them in order to --kmsg -")
    log = options.stdin_for_dash(kmsg[0]) if kmsg else None
    result = asyncio.run(scanner.scan(log, sysfs, settings_file.load(config).detection))
    if output == options.Format.JSON:
        faults = [repairs.for_vendor(fault) for fault in result.faults]
        sources = [vars(source) for source in result.sources]
        printing.as_json(
            {"status": result.status, "faults": faults, "sources": sources, "notWatched": result.unwatched}
        )
    else:
        _show(result)
    raise typer.Exit(result.status == "failed")


def _show(result: "Scan") -> None:
    page = printing.Page()
    page.line("Status: ", (result.status, result.status))
    for fault in result.faults:
        page.line("  ", (f"{fault.severity:9}", fault.severity), f"{fault.kind:7}{fault.device:12}  {fault.message}")
    for device in result.unwatched:
        page.line((f"Not watched: {device}", "info"))
    for source in result.sources:
        page.line((f"{'Read' if source.read else 'Could not read'} {source.name}: {source.detail}", "info"))
