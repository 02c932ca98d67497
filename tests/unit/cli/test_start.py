import signal
import subprocess
import sys

SIGNALS_ITSELF = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.addaudithook(lambda event, what: event == "import" and what[0] == "typer" and os.kill(os.getpid(), signal.SIGTERM))
sys.argv[1:] = ["--version"]
import backstop_cli.__main__
"""


def test_sigterm_ends_it_during_its_first_slow_import():
    """A container's first process ignores the signal unless it has a handler, and so does this one."""
    result = subprocess.run([sys.executable, "-c", SIGNALS_ITSELF], capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, b"")
