"""`reconciler`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options


class Cloud(StrEnum):
    GKE = "gke"
    HYPERPOD = "hyperpod"


def reconciler(
    config: options.Config = None,
    last_good: options.LastGood = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where agents connect.")] = "127.0.0.1:9440",
    metrics: options.Metrics = None,
    tls_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your own tls.crt, tls.key and ca.crt. Default: it makes them.")
    ] = None,
    identity: Annotated[
        str, typer.Option(metavar="NAME", envvar="POD_NAME", help="Its name in the Lease. No two may share one.")
    ] = "",
    volcano_configmap: options.VolcanoConfigMap = options.VOLCANO_CONFIGMAP,
    kubeconfig: options.Kubeconfig = None,
    volcano_namespace: options.VolcanoNamespace = "",
    verify: Annotated[
        bool, typer.Option("--verify", help="Before a node returns, run the PodTemplate gpu-backstop-verify on it.")
    ] = False,
    reboot_by: Annotated[
        Cloud | None, typer.Option(metavar="|".join(Cloud), help="In request mode, ask this cloud for the reboot.")
    ] = None,
) -> None:
    """Run the reconciler."""
    import uuid

    from backstop_core.service import log_as_json, run_until_signal
    from backstop_core.settings_file import LiveSettings
    from backstop_reconciler import service

    log_as_json()
    chosen = service.Options(
        listen,
        identity or str(uuid.uuid4()),
        metrics,
        tls_dir,
        volcano_configmap,
        volcano_namespace,
        verify,
        reboot_by.value if reboot_by else "",
    )
    run_until_signal(service.run(LiveSettings(config, last_good), kubeconfig, chosen))
