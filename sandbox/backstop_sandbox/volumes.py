"""Our ConfigMaps as files, as the kubelet shows them to pods, though without its minute of delay."""

import asyncio
import contextlib
import json
from pathlib import Path

from backstop_core import documents, names, settings_file
from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_sandbox import manifests
from backstop_sandbox.hardware import write

CONFIGMAPS = manifests.path("v1", "ConfigMap", names.NAMESPACE)


class Volumes:
    def __init__(self, kube: Kube, folder: Path) -> None:
        self._kube, self._folder = kube, folder
        self.mirror: Mirror[Json] = Mirror(kube, CONFIGMAPS, json.loads, self._changed)
        self.settings = folder / settings_file.CONFIGMAP / settings_file.KEY
        self.published = folder / names.PUBLISHED_CONFIGMAP

    def _changed(self, old: Json | None, new: Json | None) -> None:
        for key, text in (new or {}).get("data", {}).items():
            if new and text != (old or {}).get("data", {}).get(key):
                write(self._folder / new["metadata"]["name"] / key, text)

    async def configure(self, text: str) -> None:
        await self._kube.patch(f"{CONFIGMAPS}/{settings_file.CONFIGMAP}", {"data": {settings_file.KEY: text}})

    async def follow(self, file: Path, text: str) -> None:
        """Copies each edit of the file into the ConfigMap, once the file is still."""
        settling = text
        while True:
            await asyncio.sleep(0.2)
            with contextlib.suppress(BackstopError):
                if (now := documents.read_text(file)) == settling != text:
                    await self.configure(now)
                    text = now
                settling = now
