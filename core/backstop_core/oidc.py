"""A kubeconfig's old `oidc` provider. The client library cannot read many tokens, and does not verify the issuer."""

import base64
import json
import math
import ssl
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import aiohttp

from backstop_core.credentials import EARLY_SECONDS, RENEWAL_SECONDS, Credential
from backstop_core.errors import BackstopError


class Provider:
    """New tokens are kept in memory. The kubeconfig is never written."""

    def __init__(self, config: Mapping[str, Any], folder: Path) -> None:
        self._config, self._folder = {key: str(value) for key, value in config.items() if value}, folder

    async def credential(self, seconds: float) -> Credential:
        token = self._config.get("id-token", "")
        left = _expiry(token) - time.time() if token else 0
        if "refresh-token" in self._config and left <= EARLY_SECONDS:
            token = await self._refreshed(min(seconds, RENEWAL_SECONDS))
        elif left <= 0:
            raise BackstopError("oidc: the id-token is missing or has expired, and there is no refresh-token")
        return Credential(f"Bearer {token}", _expiry(token))

    async def _refreshed(self, seconds: float) -> str:
        config = self._config
        if missing := [key for key in ("idp-issuer-url", "client-id") if key not in config]:
            raise BackstopError(f"oidc: the id-token cannot be refreshed without {' and '.join(missing)}")
        issuer = config["idp-issuer-url"].rstrip("/")
        try:
            answer = await self._ask(issuer, seconds)
            config["id-token"] = str(answer["id_token"])
        except KeyError as error:
            raise BackstopError(f"oidc: the answer of {issuer} has no {error.args[0]}") from error
        except (aiohttp.ClientError, OSError, ValueError, TypeError) as error:
            cause = str(error) or type(error).__name__
            raise BackstopError(f"oidc: {issuer} did not refresh the id-token: {cause}") from error
        config["refresh-token"] = answer.get("refresh_token") or config["refresh-token"]
        return config["id-token"]

    async def _ask(self, issuer: str, seconds: float) -> Any:
        config = self._config
        form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
        headers = {}
        if secret := config.get("client-secret"):
            pair = f"{quote_plus(config['client-id'])}:{quote_plus(secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            form["client_id"] = config["client-id"]
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._trust()),
            timeout=aiohttp.ClientTimeout(total=seconds),
            raise_for_status=True,
            trust_env=True,
        ) as session:
            async with session.get(f"{issuer}/.well-known/openid-configuration") as response:
                endpoint = (await response.json(content_type=None))["token_endpoint"]
            async with session.post(endpoint, data=form, headers=headers) as response:
                return await response.json(content_type=None)

    def _trust(self) -> ssl.SSLContext:
        if data := self._config.get("idp-certificate-authority-data"):
            return ssl.create_default_context(cadata=base64.b64decode(data).decode())
        if file := self._config.get("idp-certificate-authority"):
            return ssl.create_default_context(cafile=self._folder / file)
        return ssl.create_default_context()


def _expiry(token: str) -> float:
    """A token that we cannot read is left for the API server to judge."""
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError):
        return math.inf
