"""Runs a kubeconfig's credential plugin as kubectl does. The client library hides its prompts and its failures."""

import asyncio
import base64
import math
import os
import subprocess
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec

from backstop_core.api import Json
from backstop_core.credentials import LOGIN_SECONDS, Credential
from backstop_core.errors import BackstopError
from backstop_core.kubeconfig import Cluster, Exec
from backstop_core.text import duration

EXTENSION = "client.authentication.k8s.io/exec"
"""The extension of a cluster that is meant for the plugin."""


class _Status(msgspec.Struct, frozen=True, rename="camel"):
    token: str | None = None
    expiration_timestamp: datetime | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None


class _Answer(msgspec.Struct, frozen=True, rename="camel"):
    api_version: str
    status: _Status


class _Output(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.printed, self.ended = bytearray(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.printed += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


@dataclass(frozen=True)
class Plugin:
    spec: Exec
    cluster: Cluster
    user_folder: Path
    """The folder of the file that defines the user. With several kubeconfigs, the cluster's may be another."""
    cluster_folder: Path

    async def credential(self, seconds: float) -> Credential:
        try:
            return _credential(await self._run(seconds), self.spec.api_version)
        except BackstopError as error:
            raise BackstopError(f"the credential plugin {self.spec.command} {error}") from error

    async def _run(self, seconds: float) -> bytes:
        spec, is_interactive = self.spec, self._is_interactive()
        seconds = LOGIN_SECONDS if is_interactive else seconds
        # A bare name is looked for on the PATH.
        command = str(self.user_folder / spec.command) if os.sep in spec.command else spec.command
        environment = self._environment(is_interactive)
        hint = f". {spec.install_hint.strip()}" if spec.install_hint else ""
        try:
            # It writes straight to our standard error, so that its prompts and complaints show as it makes them.
            process, output = await asyncio.get_running_loop().subprocess_exec(
                _Output,
                command,
                *spec.args or (),
                env=environment,
                stdin=None if is_interactive else subprocess.DEVNULL,
                stderr=None,
            )
        except OSError as error:
            raise BackstopError(f"cannot be run: {error.strerror}{hint}") from error
        try:
            async with asyncio.timeout(seconds):
                await output.ended.wait()
        except TimeoutError:
            raise BackstopError(f"gave no answer within {duration(seconds)}") from None
        finally:
            # This kills it if it still runs, and does not wait for a child of its own that holds the pipe.
            process.close()
        if code := process.get_returncode():
            raise BackstopError(f"failed with exit status {code}{hint}")
        return bytes(output.printed)

    def _is_interactive(self) -> bool:
        mode, has_terminal = self.spec.interactive_mode, os.isatty(0)
        if mode == "Always" and not has_terminal:
            raise BackstopError("has interactiveMode Always, but standard input is not a terminal")
        return has_terminal and mode != "Never"

    def _environment(self, is_interactive: bool) -> dict[str, str]:
        asked: Json = {"interactive": is_interactive}
        if self.spec.provide_cluster_info:
            asked["cluster"] = self._cluster_info()
        request = {"apiVersion": self.spec.api_version, "kind": "ExecCredential", "spec": asked}
        stated = {variable.name: variable.value for variable in self.spec.env or ()}
        return {**os.environ, **stated, "KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode()}

    def _cluster_info(self) -> Json:
        cluster, authority = self.cluster, self.cluster.certificate_authority_data
        if cluster.certificate_authority and not authority:
            authority = base64.b64encode((self.cluster_folder / cluster.certificate_authority).read_bytes()).decode()
        info = {
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": authority,
            "proxy-url": cluster.proxy_url,
            "disable-compression": cluster.disable_compression,
            "config": next((entry.extension for entry in cluster.extensions if entry.name == EXTENSION), None),
        }
        return {key: value for key, value in info.items() if value}


def _credential(printed: bytes, api_version: str) -> Credential:
    """What was printed may hold a secret, so no error quotes it."""
    try:
        answer = msgspec.json.decode(printed, type=_Answer)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BackstopError(f"printed no ExecCredential: {error}") from error
    if answer.api_version != api_version:
        raise BackstopError(f"answered in {answer.api_version}, but the kubeconfig asks for {api_version}")
    status = answer.status
    token, certificate, key = (status.token or "").strip(), status.client_certificate_data, status.client_key_data
    if bool(certificate) != bool(key):
        raise BackstopError("gave only one of a certificate and its key")
    if not (token or certificate):
        raise BackstopError("gave neither a token nor a certificate")
    if not token.isprintable():
        raise BackstopError("gave a token with a control character")
    return Credential(
        f"Bearer {token}" if token else None,
        status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf,
        f"{certificate}\n{key}" if certificate else "",
    )
