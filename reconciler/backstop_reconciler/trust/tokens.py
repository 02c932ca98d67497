"""Bearer tokens: the one node that an agent may speak for, and whether a scraper may see the names of jobs."""

import asyncio
import contextlib
import json
import math
import re
import time

from backstop_core import names
from backstop_core.api import Json
from backstop_core.kube import ApiError, Kube

AGENT = f"system:serviceaccount:{names.NAMESPACE}:gpu-backstop-agent"
NODE_CLAIM = "authentication.kubernetes.io/node-name"
REVIEWS_AT_ONCE = 16
SCRAPERS_REMEMBERED, SCRAPER_SECONDS = 64, 60
REVIEW_SECONDS = 3
_BEARER = re.compile(r"Bearer ([\w-]+\.[\w-]+\.[\w-]+)")


async def _review(kube: Kube, spec: Json) -> Json:
    reply = await kube.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": spec})
    status: Json = json.loads(reply)["status"]
    return status


class Reviewer:
    def __init__(self, kube: Kube) -> None:
        self._kube, self._turns = kube, asyncio.Semaphore(REVIEWS_AT_ONCE)

    async def node_of(self, authorization: str) -> str | None:
        if not (bearer := _BEARER.fullmatch(authorization)):
            return None
        async with self._turns:
            status = await _review(self._kube, {"token": bearer[1], "audiences": [names.AUDIENCE]})
        user = status.get("user", {})
        genuine = status.get("authenticated") and names.AUDIENCE in status.get("audiences", ())
        nodes: list[str] = user.get("extra", {}).get(NODE_CLAIM, [])
        return nodes[0] if genuine and user.get("username") == AGENT and nodes else None


class Scrapers:
    """Every tenant has a valid token, so a scraper must also have the right to get the URL /metrics."""

    def __init__(self, kube: Kube) -> None:
        self._kube, self._turn = kube, asyncio.Lock()
        self._allowed: dict[str, float] = {}
        """When each token was last found to have that right. Refused ones are not kept, so they crowd out none."""

    async def may_see_names(self, authorization: str) -> bool:
        if not (bearer := _BEARER.fullmatch(authorization)):
            return False
        token = bearer[1]
        if time.monotonic() - self._allowed.get(token, -math.inf) > SCRAPER_SECONDS:
            # With no answer the last one stands, or each outage would rename the series and restart their alerts.
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(REVIEW_SECONDS), self._turn:
                    self._remember(token, await self._has_right(token))
        return token in self._allowed

    def _remember(self, token: str, has_right: bool) -> None:
        self._allowed.pop(token, None)
        if has_right:
            self._allowed[token] = time.monotonic()
        if len(self._allowed) > SCRAPERS_REMEMBERED:
            del self._allowed[next(iter(self._allowed))]

    async def _has_right(self, token: str) -> bool:
        status = await _review(self._kube, {"token": token})
        if not status.get("authenticated"):
            return False
        user = status["user"]
        spec = {"user": user["username"], **{key: user[key] for key in ("groups", "uid", "extra") if key in user}}
        spec["nonResourceAttributes"] = {"path": "/metrics", "verb": "get"}
        reply = await self._kube.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        return bool(json.loads(reply)["status"]["allowed"])
