"""Where the program begins. It imports nothing slow before it has set a handler for SIGTERM."""

import os
import signal


def start() -> None:
    # The first process of a container ignores a signal that it has no handler for. A pod that was deleted during the
    # imports would go on, and write to its Node.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    from backstop_cli.main import main

    main()
