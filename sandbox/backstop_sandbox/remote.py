"""Sends one order to a running sandbox. It imports little, so that a fault lands when it is asked for."""

import json
import socket
from pathlib import Path

from backstop_core.errors import BackstopError


def send(folder: Path, **order: str | int | None) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str((folder / "control.sock").resolve()))
            connection.sendall(json.dumps(order).encode() + b"\n")
            reply = json.loads(connection.makefile().readline())
    except (OSError, ValueError) as error:
        raise BackstopError(f"{folder}: no sandbox is running here; start one with 'sandbox up'") from error
    if "error" in reply:
        raise BackstopError(reply["error"])
