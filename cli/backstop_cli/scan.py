"""`scan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backstop_cli import options

if TYPE_CHECKING:
    from backstop_agent.scan import Scan

COLOURS = {"healthy": "green", "info": "dim", "degraded": "yellow", "unknown": "yellow", "failed": "bold red"}


def scan(
    kmsg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Raw kmsg, dmesg, syslog or journal text; - is stdin.")
    ] = None,
    sysfs: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder that stands for /sys.")] = None,
    config: options.Config = None,
    output: options.Output = options.Format.TEXT,
) -> None:
    """Look once at this machine's GPUs and NICs, or only at the named inputs. Exit 1 if one has failed."""
    import asyncio

    from backstop_agent import scan as scanner
    from backstop_core import settings_file

    log = Path("/dev/stdin") if kmsg == Path("-") else kmsg
    result = asyncio.run(scanner.scan(log, sysfs, settings_file.load(config).detection))
    if output == options.Format.JSON:
        fields = ("device", "kind", "severity", "reason", "xid", "message")
        faults = [{name: getattr(fault, name) for name in fields} for fault in result.faults]
        sources = [vars(source) for source in result.sources]
        print(json.dumps({"status": result.status, "faults": faults, "sources": sources}, indent=2))
    else:
        _show(result)
    raise typer.Exit(result.status == "failed")


def _show(result: "Scan") -> None:
    from rich.console import Console
    from rich.text import Text

    from backstop_core.text import printable

    console = Console(soft_wrap=True)
    console.print(Text.assemble("Status: ", (result.status, COLOURS[result.status])))
    for fault in result.faults:
        severity = (f"{fault.severity:9}", COLOURS[fault.severity])
        console.print(Text.assemble("  ", severity, f"{fault.kind:7}{fault.device:12}  {fault.message}"))
    for source in result.sources:
        verb = "Read" if source.read else "Could not read"
        console.print(Text(f"{verb} {source.name}: {printable(source.detail)}", "dim"))
