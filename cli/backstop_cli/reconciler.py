"""`reconciler`."""

from typing import Annotated

import typer

from backstop_cli import options


def reconciler(
    config: options.Config = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where agents connect.")] = "127.0.0.1:9440",
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Run the reconciler."""
    from backstop_core.service import log_as_json, run_until_signal
    from backstop_reconciler import service

    log_as_json()
    run_until_signal(service.run(config, kubeconfig, listen))
