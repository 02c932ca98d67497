"""Keeps the certificate in force, and publishes what every pod needs: its authority and the last good settings."""

import asyncio
import base64
import time
from pathlib import Path

import structlog

from backstop_core import names
from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_core.kube import Kube
from backstop_core.service import wait_for_event
from backstop_core.settings_file import LiveSettings
from backstop_reconciler.trust import certificates

SECRET = f"/api/v1/namespaces/{names.NAMESPACE}/secrets/{names.TLS_SECRET}"
PUBLISHED = f"/api/v1/namespaces/{names.NAMESPACE}/configmaps/{names.PUBLISHED_CONFIGMAP}"
CHECK_SECONDS = 60

log = structlog.get_logger()


def from_folder(folder: Path) -> certificates.Files:
    try:
        files = {name: (folder / name).read_bytes() for name in ("tls.crt", "tls.key", "ca.crt")}
        certificates.expiry(files)
    except OSError as error:
        raise BackstopError(f"{error.filename}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise BackstopError(f"{folder}: {error}") from error
    return files


class Keeper:
    """`folder` has the operator's own certificate, if there is one."""

    def __init__(self, kube: Kube, settings: LiveSettings, folder: Path | None) -> None:
        self._kube, self._settings, self._folder = kube, settings, folder
        self.files: certificates.Files = from_folder(folder) if folder else {}
        self.ready, self.wake = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        while True:
            pause = min(CHECK_SECONDS, self._settings.current.reconciler.certificate_lifetime / 10)
            try:
                files = from_folder(self._folder) if self._folder else await self._own()
                if files != self.files:
                    log.info("certificate loaded", expires=certificates.expiry(files))
                self.files = files
                await self._publish()
                self.ready.set()
            except BackstopError as error:
                log.warning("cannot keep the certificate current; will try again", cause=str(error))
                pause = min(pause, 2)
            await wait_for_event(self.wake, pause)

    async def _own(self) -> certificates.Files:
        secret = await self._kube.get_or_make(SECRET, "v1", "Secret")
        before = {name: base64.b64decode(text) for name, text in secret.get("data", {}).items()}
        files = certificates.renewed(before, self._settings.current.reconciler.certificate_lifetime, time.time())
        if files is not before:
            await self._put(SECRET, secret, {name: base64.b64encode(data).decode() for name, data in files.items()})
        return files

    async def _publish(self) -> None:
        found = await self._kube.get_or_make(PUBLISHED, "v1", "ConfigMap")
        data = {"ca.crt": self.files["ca.crt"].decode()}
        if self._settings.text is not None:
            data["last-good.yaml"] = self._settings.text
        if not data.items() <= found.get("data", {}).items():
            await self._put(PUBLISHED, found, data)

    async def _put(self, path: str, found: Json, data: dict[str, str]) -> None:
        version = found["metadata"]["resourceVersion"]
        await self._kube.patch(path, {"metadata": {"resourceVersion": version}, "data": data})
