"""One sandbox for many tests, since starting one takes longer than most tests do."""

import contextlib

from backstop_sandbox import sandbox
from backstop_sandbox.observer import observing
from tests.support.sandbox.world import World, helm_install


@contextlib.asynccontextmanager
async def new_world(
    installed, folder, kind=World, settings=None, install=helm_install, kueue=True, dra=False, programs=None
):
    text = World.settings_text(settings or {})
    async with (
        sandbox.running(installed, folder, text, install=install, kueue=kueue, with_dra=dra, programs=programs) as box,
        observing(box) as seen,
    ):
        yield kind(box, seen, folder)


class Lender(contextlib.AsyncExitStack):
    """A test that fails may leave anything behind, so the next one gets a new sandbox."""

    def __init__(self, make):
        super().__init__()
        self._make, self._world = make, None

    @contextlib.asynccontextmanager
    async def lend(self, test):
        world, self._world = self._world, None
        if not world:
            await self.aclose()
            world = await self.enter_async_context(self._make())
        await world.reset()
        yield world
        if test.has_failed:
            print(await world.describe())
        else:
            world.check_log()
            self._world = world
