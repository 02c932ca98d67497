"""`scan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backstop_cli import options, printing
from backstop_core.errors import BackstopError

if TYPE_CHECKING:
    from backstop_agent.commands.scan import Scan


def scan(
    kmsg: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A saved kernel log, in any usual form; - is stdin.")
    ] = None,
    sysfs: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder that stands for /sys.")] = None,
    config: options.Config = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Check this machine's GPUs and NICs, or a saved log.

    With --kmsg or --sysfs it looks only at those. Exit 1 if something has failed, or if that cannot be told.
    """
    import asyncio

    from backstop_agent.commands import scan as scanner
    from backstop_core import repairs, settings_file

    if kmsg and len(kmsg) > 1:
        raise BackstopError("--kmsg takes one log; for several, pipe them in order to --kmsg -")
    log = options.stdin_for_dash(kmsg[0]) if kmsg else None
    with printing.progress("Scanning"):
        result = asyncio.run(scanner.scan(log, sysfs, settings_file.load(config).detection))
    if output == options.Format.JSON:
        faults = [
            repairs.for_vendor(fault)
            | {"host": place.host, "time": place.time, "lineNumber": place.line, "earlierBoot": place.earlier_boot}
            for fault, place in zip(result.faults, result.places, strict=True)
        ]
        sources = [vars(source) for source in result.sources]
        left_out = {"notWatched": result.unwatched, "passedOver": result.passed_over}
        printing.as_json({"status": result.status, "faults": faults, "sources": sources, **left_out})
    else:
        _show(result)
    raise typer.Exit(result.status in ("failed", "unknown"))


def _show(result: "Scan") -> None:
    page = printing.Page()
    page.line("Status: ", (result.status, result.status))
    for fault, place in zip(result.faults, result.places, strict=True):
        page.line("  ", (f"{fault.severity:9}", fault.severity), f"{fault.kind:7}{fault.device:12}  {fault.message}")
        facts = (place.host, place.time, place.line and f"line {place.line}", fault.uuid)
        more = (fault.serial and f"serial {fault.serial}", place.earlier_boot and "the machine has rebooted since")
        if told := [str(fact) for fact in (*facts, *more) if fact]:
            page.line((f"{'':18}{', '.join(told)}", "info"))
    for device in result.unwatched:
        page.line((f"Not watched: {device}", "info"))
    for source in result.sources:
        page.line((f"{'Read' if source.read else 'Could not read'} {source.name}: {source.detail}", "info"))
