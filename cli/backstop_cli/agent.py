"""`agent`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options
from backstop_core.errors import BackstopError


def agent(
    node: Annotated[str, typer.Option(metavar="NAME", envvar="NODE_NAME", help="This node's name.")] = "",
    config: options.Config = None,
    last_good: options.LastGood = None,
    reconciler: Annotated[
        list[str] | None, typer.Option(metavar="HOST:PORT", help="Repeatable. Without it, soft signs need no grant.")
    ] = None,
    ca_file: Annotated[
        Path, typer.Option(metavar="FILE", help="The authority of the reconciler's certificate.")
    ] = Path("/etc/gpu-backstop/published/ca.crt"),
    token_file: Annotated[Path, typer.Option(metavar="FILE", help="A token for the audience gpu-backstop.")] = Path(
        "/var/run/secrets/gpu-backstop/token"
    ),
    metrics: options.Metrics = None,
    kubeconfig: options.Kubeconfig = None,
    kmsg: Annotated[Path, typer.Option(metavar="FILE", help="The kernel log.")] = Path("/dev/kmsg"),
    sysfs: Annotated[Path, typer.Option(metavar="DIR", help="The host's sysfs.")] = Path("/sys"),
    proc: Annotated[Path, typer.Option(metavar="DIR", help="Where the boot id and uptime are read.")] = Path("/proc"),
    pod_resources: Annotated[Path, typer.Option(metavar="SOCKET", help="The kubelet's socket.")] = Path(
        "/var/lib/kubelet/pod-resources/kubelet.sock"
    ),
    device_plugins: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder of the device plugins' sockets.")
    ] = Path("/var/lib/kubelet/device-plugins"),
    driver_root: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A tree in which to look for the NVML library first. Repeatable."),
    ] = None,
    repair_root: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Allows resets and reboots, through the nvidia-smi and D-Bus socket below DIR."
        ),
    ] = None,
) -> None:
    """Run the node agent."""
    # structlog would load rich for a renderer that we do not use, at 5 MiB on every node.
    sys.modules["rich"] = None  # type: ignore[assignment]
    from backstop_agent import monitor, service, stream
    from backstop_agent.repair.host import Host
    from backstop_core import settings_file
    from backstop_core.service import log_as_json, run_until_signal

    log_as_json()
    settings = settings_file.LiveSettings(config, last_good)
    if not node:
        raise BackstopError("the agent needs its node's name: give --node or set NODE_NAME")
    if wrong := [address for address in reconciler or () if not address.rpartition(":")[2].isdecimal()]:
        raise BackstopError(f"--reconciler {wrong[0]}: not HOST:PORT")
    paths = monitor.Paths(kmsg, sysfs, proc, pod_resources, tuple(driver_root or ()), device_plugins)
    link = stream.Link(tuple(reconciler), ca_file, token_file) if reconciler else None
    host = Host(repair_root) if repair_root else None
    run_until_signal(service.run(node, paths, settings, kubeconfig, link, metrics, host))
