import subprocess
import sys
from collections import Counter

import pytest


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, env=None, **options):
        command = [sys.executable, "-m", "backstop_cli", *map(str, arguments)]
        env = {"HOME": str(tmp_path), **(env or {})}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=300, check=False, **options)

    return run


def pytest_collection_modifyitems(items):
    """End-to-end tests go last, the longest files first: each worker then starts one sandbox, and both end together."""
    sizes = Counter(item.path for item in items)
    items.sort(
        key=lambda item: (item.path.parent.name == "e2e", -sizes[item.path] - 20 * ("crashes" in item.path.name))
    )
