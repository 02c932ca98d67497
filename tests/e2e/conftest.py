import pytest

from backstop_sandbox import sandbox, tools
from backstop_sandbox.observer import observing
from tests.e2e.world import World, helm_install


@pytest.fixture(scope="package")
async def _world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sandbox")
    running = sandbox.running(await tools.install(), folder, World.settings_text({}), install=helm_install)
    async with running as box, observing(box) as seen:
        world = World(box, seen, folder)
        yield world
        world.check_log()


@pytest.fixture
async def world(_world):
    """The one sandbox, emptied of what the last test left."""
    await _world.reset()
    yield _world
    print(await _world.describe())
