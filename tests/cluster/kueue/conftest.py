import pytest

from tests.support.sandbox.lending import Lender, new_world


@pytest.fixture(scope="package")
async def _lender(installed, tmp_path_factory):
    async with Lender(lambda: new_world(installed, tmp_path_factory.mktemp("sandbox"))) as lender:
        yield lender
