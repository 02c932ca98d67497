"""Where the program begins. It imports nothing slow before it has set a handler for SIGTERM."""

import importlib.util
import os
import signal
import sys


def start() -> None:
    # The first process of a container ignores a signal that it has no handler for. A pod that was deleted during the
    # imports would go on, and write to its Node.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    _skip_unused_clients()
    from backstop_cli.main import main

    main()


def _skip_unused_clients() -> None:
    """These two packages import every client that they hold, at 8 MiB and 0.1 s. We use a few modules of one."""
    for name in ("kubernetes", "kubernetes.aio"):
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
