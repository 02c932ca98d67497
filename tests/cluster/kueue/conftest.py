import pytest

from tests.support.sandbox.lending import Lender, new_world


@pytest.fixture(scope="package")
async def _lender(installed, tmp_path_factory):
    async with Lender(lambda: new_world(installed, tmp_path_factory.mktemp("sandbox"))) as lender:
        yield lender


@pytest.fixture
async def world(_lender, request):
    """A sandbox with no jobs, queues or faults."""
    async with _lender.lend(request.node) as found:
        yield found
