"""`agent`."""

from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options
from backstop_core.errors import BackstopError


def agent(
    node: Annotated[str, typer.Option(envvar="NODE_NAME", help="This node's name.")] = "",
    config: options.Config = None,
    reconciler: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Without it, soft signs are fenced with no grant.")
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    kmsg: Annotated[Path, typer.Option(help="The kernel log.")] = Path("/dev/kmsg"),
    sysfs: Annotated[Path, typer.Option(help="The host's sysfs.")] = Path("/sys"),
    proc: Annotated[Path, typer.Option(help="Where the boot id and uptime are read.")] = Path("/proc"),
    pod_resources: Annotated[Path, typer.Option(help="The kubelet's socket.")] = Path(
        "/var/lib/kubelet/pod-resources/kubelet.sock"
    ),
    driver_root: Annotated[
        list[Path] | None, typer.Option(help="A tree in which to look for the NVML library first. Repeatable.")
    ] = None,
) -> None:
    """Run the node agent."""
    from backstop_agent import monitor, service
    from backstop_core import settings_file
    from backstop_core.service import log_as_json, run_until_signal

    settings = settings_file.LiveSettings(config)
    if not node:
        raise BackstopError("the agent needs its node's name: give --node or set NODE_NAME")
    log_as_json()
    paths = monitor.Paths(kmsg, sysfs, proc, pod_resources, tuple(driver_root or ()))
    run_until_signal(service.run(node, paths, settings, kubeconfig, reconciler))
