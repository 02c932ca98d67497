"""Reads the history from a live cluster."""

import msgspec

from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import pages
from backstop_reconciler.model import decode
from backstop_reconciler.model.incidents import NO_CRD, PATH, Incident
from backstop_reconciler.model.wire import Wire


class _Object(Wire, frozen=True):
    spec: Incident


async def read(kube: Kube) -> tuple[list[Incident], list[str]]:
    """The incidents, and for each that cannot be read its name and the cause."""
    found, unread = [], []
    try:
        # Version 0 is served from the API server's cache, in one piece and several times as fast.
        async for page in pages(kube, PATH, {"resourceVersion": "0"}):
            for raw in page.items or ():
                try:
                    found.append(msgspec.json.decode(raw, type=_Object).spec)
                except msgspec.DecodeError as error:
                    unread.append(f"{decode.metadata(bytes(raw)).name}: {error}")
    except ApiError as error:
        if error.status != 404:
            raise
        raise BackstopError(
            f"there is no history, since {NO_CRD}. Upgrade the chart, or apply deploy/history"
        ) from error
    return found, unread
