"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from backstop_core.errors import BackstopError


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", metavar="text|json", help="Output format.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings, bare or in a ConfigMap manifest.")]
Kubeconfig = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Default: as kubectl, then the pod's service account.")
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig context.")]
ClusterConfig = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Settings to judge by. Default: our ConfigMap's.")
]
Filter = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Only this namespace's jobs. Default: all.")
]
# Arguments are hidden from the list in the help, which would show their Python types. The usage line names them.
Node = Annotated[str, typer.Argument(metavar="NODE", hidden=True)]
VOLCANO_CONFIGMAP = "volcano-scheduler-configmap"
VolcanoNamespace = Annotated[
    str, typer.Option(metavar="NAME", help="Where Volcano's scheduler and its ConfigMap are. Default: volcano-system.")
]
VolcanoConfigMap = Annotated[str, typer.Option(metavar="NAME", help="The ConfigMap of Volcano's scheduler.")]
LastGood = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings to start with if --config is invalid.")]
Metrics = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serves /metrics, /healthz and /readyz.")]


def seconds(flag: str, text: str) -> float:
    from backstop_core import settings

    try:
        return settings.seconds(text)
    except ValueError as error:
        raise BackstopError(f"{flag} {text}: {error}") from error


def stdin_for_dash(path: Path) -> Path:
    return Path("/dev/stdin") if path == Path("-") else path


Nodes = Annotated[list[str] | None, typer.Argument(metavar="[NODE]...", hidden=True)]
Selector = Annotated[str, typer.Option("--selector", "-l", metavar="SELECTOR", help="Nodes by label.")]


def require_nodes(nodes: list[str] | None, selector: str) -> list[str]:
    if bool(nodes) == bool(selector):
        raise BackstopError("name the nodes, or select them with -l, but not both")
    return nodes or []
