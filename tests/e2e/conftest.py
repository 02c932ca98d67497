import pytest

from backstop_sandbox import sandbox, tools
from backstop_sandbox.observer import observing
from tests.e2e.world import World


@pytest.fixture(scope="package")
async def _world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sandbox")
    settings = folder / "settings.json"
    settings.write_text(World.settings_text({}))
    async with sandbox.running(await tools.install(), folder, settings) as box, observing(box) as seen:
        yield World(box, seen, settings)


@pytest.fixture
async def world(_world):
    """The one sandbox, emptied of what the last test left."""
    await _world.reset()
    yield _world
    print(await _world.describe())
