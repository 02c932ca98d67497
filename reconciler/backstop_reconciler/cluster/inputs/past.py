"""Lists the recorded incidents for the commands."""

from typing import NamedTuple
from urllib.parse import quote

import msgspec

from backstop_core.api import collection_path
from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError, Kube
from backstop_core.mirror import pages
from backstop_reconciler.model import decode
from backstop_reconciler.model.incidents import API, JOBS_KIND, NO_CRD, PATH, Incident
from backstop_reconciler.model.wire import Wire


class _Object(Wire, frozen=True):
    spec: Incident


class Past(NamedTuple):
    incidents: list[Incident]
    unread: list[str]
    """For each incident that cannot be read, its name and the cause."""
    only_of: str = ""
    """A namespace, if these are only its copies."""


async def read(kube: Kube, namespace: str) -> Past:
    """All incidents, or else what this namespace may know of them."""
    try:
        return await _listed(kube, PATH)
    except ApiError as error:
        if error.status == 404:
            raise BackstopError(
                f"there is no history, since {NO_CRD}. Upgrade the chart, or apply deploy/history"
            ) from error
        if error.status != 403:
            raise
    return await of_namespace(kube, namespace)


async def of_namespace(kube: Kube, namespace: str) -> Past:
    found = await _listed(kube, collection_path(API, JOBS_KIND, quote(namespace, safe="")))
    return found._replace(only_of=namespace)


async def _listed(kube: Kube, path: str) -> Past:
    found = Past([], [])
    # Version 0 is served from the API server's cache, in one piece and several times as fast.
    async for page in pages(kube, path, {"resourceVersion": "0"}):
        for raw in page.items or ():
            try:
                found.incidents.append(msgspec.json.decode(raw, type=_Object).spec)
            except msgspec.DecodeError as error:
                found.unread.append(f"{decode.metadata(bytes(raw)).name}: {error}")
    return found
