"""Carries out `pause` and `resume`."""

import asyncio
import time
from typing import NamedTuple

from backstop_core import pause, stored
from backstop_core.api import APPLY, Write
from backstop_core.faults import CLOCK_SLACK
from backstop_core.kube import Kube
from backstop_reconciler.cluster import statuses
from backstop_reconciler.model import decode
from backstop_reconciler.model.stored import STATE_REF, VERSION, State

ANSWER_SECONDS = 10


class Answer(NamedTuple):
    before: State
    after: State | None
    """None if no reconciler has acted on the order in time."""


async def order(kube: Kube, is_on: bool, frees_holds: bool = False) -> Answer:
    before, ahead, ref = await _state(kube), kube.clock_ahead or 0, pause.REF
    at = round(time.time() - (ahead if abs(ahead) > CLOCK_SLACK else 0), 3)
    body = {"apiVersion": ref.api_version, "kind": ref.kind, "metadata": {"name": ref.name}}
    body |= {"data": {pause.KEY: stored.write(pause.Pause(pause.VERSION, is_on, at, frees_holds))}}
    await kube.request("PATCH", Write("PATCH", ref, {}).path, body, content_type=APPLY, query={"force": "true"})
    deadline = time.monotonic() + ANSWER_SECONDS
    while (after := await _state(kube)).pause_seen != at:
        if time.monotonic() > deadline:
            return Answer(before, None)
        await asyncio.sleep(0.05)
    return Answer(before, after)


async def _state(kube: Kube) -> State:
    with statuses.ignoring(404):
        return decode.state(await kube.request("GET", Write("GET", STATE_REF, {}).path))
    return State(VERSION)
