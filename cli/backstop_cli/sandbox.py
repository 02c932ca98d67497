"""`sandbox up`, `sandbox fail`, `sandbox behave` and `sandbox repair`."""

import importlib.util
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options
from backstop_core.errors import BackstopError

MAX_NODES = 64

app = typer.Typer(
    help="Run a local cluster with simulated GPUs.\n\nKubernetes and Kueue are real.", no_args_is_help=True
)
Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The sandbox's folder: kubeconfig and logs.")]
Dra = Annotated[bool, typer.Option("--dra", help="Offer the GPUs through DRA, in place of the device plugin.")]


def require_extra() -> None:
    if not importlib.util.find_spec("rattler"):
        raise BackstopError("this needs the sandbox extra: in a clone, run pip install '.[sandbox]'")


@app.command()
def up(
    folder: Folder,
    nodes: Annotated[int, typer.Option(metavar="COUNT", min=1, max=MAX_NODES, help="Nodes of 8 GPUs.")] = 4,
    config: options.Config = None,
    kueue: Annotated[Path | None, typer.Option(metavar="FILE", help="Another Kueue binary.")] = None,
    kueue_crds: Annotated[
        Path | None, typer.Option(metavar="DIR", help="That Kueue's config/components folder.")
    ] = None,
    kueue_config: Annotated[Path | None, typer.Option(metavar="FILE", help="A Kueue Configuration.")] = None,
    kueue_version: Annotated[str | None, typer.Option(metavar="VERSION", help="0.19.2 (default) or 0.17.8.")] = None,
    dra: Dra = False,
    operator: Annotated[
        bool, typer.Option("--gpu-operator", help="Nodes like those of NVIDIA's GPU Operator.")
    ] = False,
    pytorch: Annotated[
        bool, typer.Option("--pytorch", help="Install PyTorch, and really run the command of a pod that asks for it.")
    ] = False,
    rack_size: Annotated[
        int, typer.Option(metavar="COUNT", min=0, help="Put nodes of 4 GPUs in NVLink racks of this many.")
    ] = 0,
) -> None:
    """Start a sandbox, and run it until SIGINT or SIGTERM. DIR/kubeconfig appears when all is ready."""
    require_extra()
    from backstop_core import documents, settings_file
    from backstop_core.service import run_until_signal
    from backstop_sandbox import control, tools

    if dra and (operator or rack_size):
        raise BackstopError(f"give --dra or {'--gpu-operator' if operator else '--rack-size'}, not both")
    settings_file.load(config)
    overrides = documents.parse(documents.read_text(kueue_config), str(kueue_config)) if kueue_config else [{}]
    if len(overrides) != 1 or not isinstance(overrides[0], dict):
        raise BackstopError(f"{kueue_config}: expected one Kueue Configuration")

    def ready(installed: tools.Tools) -> None:
        print(f"The sandbox is ready; Ctrl-C stops it. Logs are in {folder / 'logs'}. In another terminal:")
        print(f"  export KUBECONFIG={folder.absolute() / 'kubeconfig'} PATH={installed.bin}:$PATH", flush=True)

    version = kueue_version.removeprefix("v") if kueue_version else tools.KUEUE_VERSIONS[0]
    run_until_signal(
        control.serve(
            folder, nodes, config, kueue, kueue_crds, overrides[0], ready, version, dra, operator, pytorch, rack_size
        )
    )


class How(StrEnum):
    XID = "xid"
    WITHDRAW = "withdraw"
    PLUGIN_DOWN = "plugin-down"
    DIE = "die"
    STALL = "stall"
    SLOW = "slow"


@app.command()
def fail(
    folder: Folder,
    node: options.Node,
    how: Annotated[How, typer.Option(metavar="|".join(How), help="The way in which it fails.")] = How.XID,
    gpu: Annotated[int | None, typer.Option(metavar="INDEX", min=0, help="The GPU's index. Default: 0.")] = None,
    all_gpus: Annotated[bool, typer.Option("--all-gpus", help="Every GPU of the node.")] = False,
    xid: Annotated[
        int | None, typer.Option(metavar="NUMBER", min=0, max=999_999, help="The Xid that it logs. Default: 79.")
    ] = None,
    unkillable: Annotated[bool, typer.Option("--unkillable", help="Its pods end only with a reboot.")] = False,
    nic: Annotated[int | None, typer.Option(metavar="INDEX", min=0, help="Take this NIC's port down instead.")] = None,
) -> None:
    """Break simulated hardware. Its pods hang, and the node stays Ready unless it dies."""
    from backstop_sandbox import remote

    if all_gpus and gpu is not None:
        raise BackstopError("give --gpu or --all-gpus, not both")
    if xid is not None and how != How.XID:
        raise BackstopError(f"--xid does not go with --how {how}, which logs nothing")
    if nic is not None:
        if how != How.XID or all_gpus or unkillable:
            raise BackstopError("--nic does not go with --how, --all-gpus or --unkillable")
        remote.send(folder, do="fail-nic", node=node, nic=nic)
        print(f"{node}: the port of NIC {nic} is down")
        return
    gpu, xid = None if all_gpus else gpu or 0, 79 if xid is None else xid
    remote.send(folder, do="fail", node=node, gpu=gpu, xid=xid, how=how, unkillable=unkillable)
    which = "every GPU" if all_gpus else f"GPU {gpu}"
    done = {
        How.XID: f"{which} logged Xid {xid}",
        How.WITHDRAW: f"the device plugin withholds {which}",
        How.PLUGIN_DOWN: "the device plugin has gone",
        How.DIE: "the machine has stopped, and turns NotReady in about 50 s",
        How.STALL: "the GPUs of its pods spin",
        How.SLOW: f"heat holds down the clocks of {which}",
    }
    print(f"{node}: {done[how]}" + (f". The pods on {which} end only with a reboot" if unkillable else ""))


class Behaviour(StrEnum):
    WORKS = "works"
    FAILS = "fails"
    HANGS = "hangs"
    NO_CURE = "no-cure"


@app.command()
def behave(
    folder: Folder,
    node: options.Node,
    reset: Annotated[Behaviour, typer.Option(metavar="|".join(Behaviour), help="A GPU reset.")] = Behaviour.WORKS,
    reboot: Annotated[Behaviour, typer.Option(metavar="|".join(Behaviour), help="A reboot.")] = Behaviour.WORKS,
) -> None:
    """Choose how a simulated machine answers its agent's repairs."""
    from backstop_sandbox import remote

    remote.send(folder, do="behave", node=node, reset=reset, reboot=reboot)
    print(f"{node}: reset {reset}, reboot {reboot}")


@app.command()
def repair(folder: Folder, node: options.Node) -> None:
    """Mend a node's hardware and reboot it. The fence lifts after detection.clearAfter."""
    from backstop_sandbox import remote

    remote.send(folder, do="repair", node=node)
    print(f"{node}: mended and rebooted")
