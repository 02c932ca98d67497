import subprocess
import sys

import pytest


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, env=None, **options):
        command = [sys.executable, "-m", "backstop_cli", *map(str, arguments)]
        env = {"HOME": str(tmp_path), **(env or {})}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=300, check=False, **options)

    return run
