"""Raw requests to the API server. The client library supplies credentials and transport, not models."""

import asyncio
import contextlib
import copy
import json
import os
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import aiohttp
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config.incluster_config import load_incluster_config
from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from backstop_core import exec_plugin, names, oidc
from backstop_core.api import APPLY, JSON, MERGE, Json
from backstop_core.credentials import LOGIN_SECONDS, Credential, Renewal, Source
from backstop_core.errors import BackstopError
from backstop_core.kubeconfig import Cluster, User, check_proxy, impersonation, read
from backstop_core.text import printable

REQUEST_SECONDS = 30
MAX_RETRY_AFTER = 60
"""A longer Retry-After is cut to this, so that one wrong answer cannot stop us for hours."""
KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
"""A watch on a machine that died without a word breaks within 30 s. Not every system has all these options."""


class ApiError(BackstopError):
    """A refused request, or with status 0 one that got no answer."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(printable(message, 500))
        self.status = status
        self.retry_after = min(retry_after, MAX_RETRY_AFTER) if retry_after > 0 else 0
        """The seconds that the server asked us to wait before the next try."""


class Kube:
    clock_ahead: float | None = None
    """By how many seconds our clock is ahead of the API server's, to within one. None until it has answered."""

    def __init__(self, configuration: Configuration, manager: str, namespace: str = "default") -> None:
        self.namespace = namespace
        """The context's."""
        self._configuration = configuration
        self._manager = manager
        self._rest = RESTClientObject(configuration)
        self._may_write: Callable[[], bool] = lambda: True
        self._renewal: Renewal | None = None

    def writing_while(self, may_write: Callable[[], bool]) -> Self:
        """The same connection, refusing to send a write unless this holds."""
        guarded = copy.copy(self)
        guarded._may_write = may_write
        return guarded

    @classmethod
    async def connect(
        cls, kubeconfig: Path | None = None, context: str | None = None, manager: str = names.FIELD_MANAGER
    ) -> Self:
        """Looks where kubectl does: the given file, KUBECONFIG, the home folder, then the pod's account."""
        configuration = Configuration()
        configuration.connection_pool_maxsize = 100
        home = Path.home() / ".kube" / "config"
        source = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
        try:
            if not source and not home.exists() and "KUBERNETES_SERVICE_HOST" in os.environ:
                load_incluster_config(configuration)
                return cls(configuration, manager)
            source = source or str(home)
            if not any(map(os.path.exists, source.split(os.pathsep))):
                raise FileNotFoundError("no such file")
            namespace, credentials = await _load(source, context, configuration)
            first = await credentials(LOGIN_SECONDS)
            kube = cls(configuration, manager, namespace)
            kube._renewal = Renewal(credentials, first)
            if first.certificate:
                kube._present(first.certificate)
            return kube
        except Exception as error:  # the loaders raise whatever their parsers do
            cause = printable(str(error) or type(error).__name__, 1000)
            raise BackstopError(f"{source or 'service account'}: {cause}") from error

    def _present(self, certificate: str) -> None:
        """The ssl module reads a key only from a file."""
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(certificate)
            file.flush()
            try:
                self._rest.ssl_context.load_cert_chain(file.name)
            except OSError as error:
                raise BackstopError(f"the credential plugin's certificate and key cannot be used: {error}") from error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._rest.close()

    async def request(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        *,
        content_type: str = JSON,
        accept: str = JSON,
        query: Mapping[str, str] | None = None,
    ) -> bytes:
        if method in ("POST", "PUT", "PATCH"):
            query = {"fieldManager": self._manager, **(query or {})}
        headers = {"Content-Type": content_type, "Accept": accept}
        payload: Json | list[Json] | bytes | None = body
        if content_type == APPLY:
            # The server reads an apply as YAML, which refuses a raw DEL and JSON's escape for an emoji.
            # With a charset in the type, the client library sends our bytes as they are.
            headers["Content-Type"] += "; charset=utf-8"
            payload = json.dumps(body, ensure_ascii=False).replace("\x7f", r"\x7f").encode("ascii", "backslashreplace")
        timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS, sock_connect=5)
        async with self._open(method, path, query, headers, payload, timeout) as response:
            return await response.read()

    async def get(self, path: str, **query: str) -> Json:
        found: Json = json.loads(await self.request("GET", path, query=query))
        return found

    async def get_or_make(self, path: str, api_version: str, kind: str) -> Json:
        """Makes it empty if it is missing. RBAC can grant that for one name, as it cannot a POST."""
        try:
            return await self.get(path)
        except ApiError as error:
            if error.status != 404:
                raise
        empty = {"apiVersion": api_version, "kind": kind, "metadata": {"name": path.rpartition("/")[2]}}
        made: Json = json.loads(await self.patch(path, empty, APPLY))
        return made

    async def patch(self, path: str, body: Json, content_type: str = MERGE) -> bytes:
        return await self.request("PATCH", path, body, content_type=content_type)

    async def edit(self, path: str, operations: list[Json]) -> bytes:
        return await self.request("PATCH", path, operations, content_type="application/json-patch+json")

    @contextlib.asynccontextmanager
    async def lines(
        self, path: str, query: Mapping[str, str], accept: str, silence: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """A streamed response, line by line. It fails after `silence` seconds without a byte."""
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=silence)
        async with self._open("GET", path, query, {"Accept": accept}, None, timeout) as response:
            _keep_alive(response)
            yield _split(response.content.iter_any())

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        headers: dict[str, str],
        body: Json | list[Json] | bytes | None,
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        host = self._configuration.host
        headers["User-Agent"] = self._manager
        url = f"{host}{path}?{urlencode(query)}" if query else f"{host}{path}"

        async def send(token: str | None) -> aiohttp.ClientResponse:
            if method != "GET" and not self._may_write():
                raise ApiError(0, f"{method} {path}: not sent, since this replica does not lead")
            sent, signed = time.time(), headers | ({"Authorization": token} if token else {})
            reply = await self._rest.request(method, url, signed, body, _request_timeout=timeout)
            response: aiohttp.ClientResponse = reply.response
            # The header has whole seconds, and a slow answer does not show when it was stamped.
            if (theirs := _moment(response.headers.get("Date", ""))) and 0 <= (took := time.time() - sent) < 1:
                self.clock_ahead = sent + took / 2 - (theirs + 0.5)
            return response

        try:
            response = await send(token := await self._token())
            if response.status == 401 and token:
                async with response:
                    refusal = await _refusal(response, f"{method} {path}")
                try:
                    renewed = await self._token(refused=token)
                except ApiError as error:
                    raise ApiError(refusal.status, f"{refusal}; {error}") from error
                if renewed == token:
                    raise refusal
                response = await send(renewed)
            async with response:
                if response.status >= 300:
                    raise await _refusal(response, f"{method} {path}")
                if response.content_type == "text/html":
                    raise ApiError(0, f"{host} answered with a web page; is a proxy in the way?")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"no answer from {host}: {str(error) or type(error).__name__}") from error

    async def _token(self, refused: str | None = None) -> str | None:
        try:
            if self._renewal:
                return await self._renewal.authorization(refused)
            return await self._configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
        except Exception as error:  # a refresh reads a file or runs a plugin, and raises whatever they do
            cause = str(error) or type(error).__name__
            raise ApiError(0, f"cannot renew the credentials for {self._configuration.host}: {cause}") from error


async def _load(paths: str, context: str | None, configuration: Configuration) -> tuple[str, Source]:
    """Fills in the configuration from these kubeconfigs. Gives the context's namespace and its user's credentials."""
    files = KubeConfigMerger(paths)
    # The library would take the last file's, and kubectl takes the first.
    current = (file["current-context"] for file in files.config_files.values() if file.get("current-context"))
    loader = KubeConfigLoader(files.config, context or next(current, None), config_base_path=None)
    chosen = loader.current_context["context"]
    cluster_entry, cluster_folder = _entry(files.config, "cluster", chosen["cluster"])
    user_entry, user_folder = _entry(files.config, "user", chosen.get("user"))
    cluster = read(cluster_entry, Cluster, f"cluster {chosen['cluster']}")
    user = read(user_entry, User, f"user {chosen.get('user')}")
    check_proxy(cluster)
    # As the session's own headers they go with every request, and a name may be repeated.
    configuration.client_session_kwargs = {"headers": impersonation(user)}

    async def by_library(seconds: float) -> Credential:
        async with asyncio.timeout(seconds):
            await loader.load_and_set(configuration)
        # A token's file often ends with a newline, which no header may hold.
        return Credential(configuration.api_key.get("BearerToken", "").strip() or None)

    namespace, provider = chosen.get("namespace") or "default", user.auth_provider
    # The library must not run these two, since we do.
    user_entry.pop("exec", None)
    if provider and provider.name == "oidc":
        loader.provider = None
        source = oidc.Provider(provider.config or {}, user_folder).credential
    elif provider and provider.name != "gcp":
        raise BackstopError(f"the auth-provider {provider.name} is not supported. Use its credential plugin")
    elif user.plugin:
        source = exec_plugin.Plugin(user.plugin, cluster, user_folder, cluster_folder).credential
    else:
        return namespace, by_library
    await loader.load_and_set(configuration)
    return namespace, source


def _entry(merged: Any, kind: str, name: str | None) -> tuple[Json, Path]:
    """The library's own copy of a cluster or a user, and the folder from which its relative paths start."""
    for found in merged.value[f"{kind}s"]:
        if found.value["name"] == name:
            return found.value.get(kind) or {}, Path(found.path).absolute().parent
    return {}, Path()


async def _refusal(response: aiohttp.ClientResponse, request: str) -> ApiError:
    """Retry-After holds seconds or a date."""
    asked = response.headers.get("Retry-After", "")
    try:
        wait = float(asked)
    except ValueError:
        wait = _moment(asked) - (_moment(response.headers.get("Date", "")) or time.time())
    return ApiError(response.status, f"{request}: {_cause(await response.read())}", wait)


def _moment(header: str) -> float:
    try:
        return parsedate_to_datetime(header).timestamp()
    except (ValueError, OverflowError):
        return 0


def _keep_alive(response: aiohttp.ClientResponse) -> None:
    transport = response.connection and response.connection.transport
    if transport and not transport.is_closing() and (found := transport.get_extra_info("socket")):
        found.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEPALIVE.items():
            if hasattr(socket, option):
                found.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


async def _split(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in chunks:
        *complete, rest = (rest + chunk).split(b"\n")
        for line in complete:
            yield line


def _cause(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")
