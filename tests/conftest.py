import hashlib
import subprocess
import sys
from collections import Counter

import pytest

from backstop_sandbox import tools
from tests.support.sandbox.lending import Lender, new_world

SANDBOX_FIXTURES = {"world", "installed"}


def pytest_addoption(parser):
    parser.addoption("--shuffle", metavar="SEED", default="", help="Run the tests in the order that this seed gives.")
    parser.addoption("--kueue-version", default=tools.KUEUE_VERSIONS[0], choices=tools.KUEUE_VERSIONS)


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, env=None, max_mib=None, **options):
        command = [sys.executable, "-m", "backstop_cli", *map(str, arguments)]
        if max_mib:
            # Not with preexec_fn: it needs a full fork, which can crash once another test has started gRPC's threads.
            command = ["/bin/sh", "-c", f'ulimit -v {max_mib * 1024} && exec "$@"', "sh", *command]
        env = {"HOME": str(tmp_path), **(env or {})}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=300, check=False, **options)

    return run


@pytest.fixture(scope="session")
async def installed(request):
    """The programs that a sandbox runs."""
    return await tools.install(kueue_version=request.config.getoption("--kueue-version"))


@pytest.fixture(scope="module")
async def _lender(installed, tmp_path_factory, request):
    """A module has a plain sandbox of its own, unless it or its folder defines another."""
    async with Lender(lambda: new_world(installed, tmp_path_factory.mktemp(request.path.stem))) as lender:
        yield lender


@pytest.fixture
async def world(_lender, request):
    """A sandbox with no jobs, queues or faults."""
    async with _lender.lend(request.node) as found:
        yield found


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.has_failed = report.failed or getattr(item, "has_failed", False)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks the tests that need a cluster, and orders all. A folder stays together, since it shares a sandbox."""
    for item in items:
        if SANDBOX_FIXTURES & set(item.fixturenames):
            item.add_marker("cluster")
        if (kept := item.get_closest_marker("long_except")) and item.callspec.id not in kept.args:
            item.add_marker("long")
    seed, sizes = config.getoption("--shuffle"), Counter(item.path for item in items)

    def shuffled(item):
        parts = item.path.parent.name, item.path.name, item.name
        return [hashlib.sha256(f"{seed} {part}".encode()).digest() for part in parts]

    def longest_first(item):
        """End-to-end tests go last, and the longest files first, so that both workers end together."""
        return item.path.parent.match("cluster/kueue"), -sizes[item.path] - 20 * ("crashes" in item.path.name)

    items.sort(key=shuffled if seed else longest_first)
