"""From an agent's token to the one node that it may speak for."""

import asyncio
import json
import re

from backstop_core import names
from backstop_core.kube import Kube

AGENT = f"system:serviceaccount:{names.NAMESPACE}:gpu-backstop-agent"
NODE_CLAIM = "authentication.kubernetes.io/node-name"
REVIEWS_AT_ONCE = 16
_BEARER = re.compile(r"Bearer ([\w-]+\.[\w-]+\.[\w-]+)")


class Reviewer:
    def __init__(self, kube: Kube) -> None:
        self._kube, self._turns = kube, asyncio.Semaphore(REVIEWS_AT_ONCE)

    async def node_of(self, authorization: str) -> str | None:
        if not (bearer := _BEARER.fullmatch(authorization)):
            return None
        review = {"spec": {"token": bearer[1], "audiences": [names.AUDIENCE]}}
        async with self._turns:
            reply = await self._kube.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)
        status = json.loads(reply)["status"]
        user = status.get("user", {})
        genuine = status.get("authenticated") and names.AUDIENCE in status.get("audiences", ())
        nodes: list[str] = user.get("extra", {}).get(NODE_CLAIM, [])
        return nodes[0] if genuine and user.get("username") == AGENT and nodes else None
