"""Settings from a file, bare or inside a ConfigMap manifest, followed as it changes."""

import asyncio
import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import structlog
from pydantic import ValidationError

from backstop_core import documents, pause
from backstop_core.errors import BackstopError
from backstop_core.notices import Notice, Ref
from backstop_core.settings import Settings
from backstop_core.text import printable

CONFIGMAP = "gpu-backstop"
KEY = "config.yaml"
RELOAD_SECONDS = 2

log = structlog.get_logger()


def load(path: Path | None) -> Settings:
    return parse(documents.read_text(path), str(path)) if path else Settings()


def parse(text: str, place: str, warn: Callable[[str], object] = lambda warning: None) -> Settings:
    found = documents.parse(text, place)
    if any(isinstance(item, dict) and "kind" in item for item in found):
        key, text = _in_configmap(found, place)
        inside = f"{place} (data.{key})"
        found = documents.parse(text, inside)
        if key != KEY:
            if not all(isinstance(item, dict) for item in found):
                raise BackstopError(f"{place}: the ConfigMap has no text under data.{KEY}")
            warn(f"{inside}: the services read data.{KEY}, so rename this key before you apply it")
        place = inside
    if len(found) > 1:
        raise BackstopError(f"{place}: {len(found)} documents, but settings are one")
    values = found[0] if found else {}
    if not isinstance(values, dict):
        raise BackstopError(f"{place}: settings are keys and values, such as 'mode: observe'")
    try:
        return Settings.model_validate(_without_empty(values))
    except ValidationError as error:
        raise BackstopError(f"{place}: {_explain(error)}") from error


def _without_empty(values: dict[Any, Any]) -> dict[Any, Any]:
    """A section whose lines are all commented out reads as null, and means its defaults."""
    sections = {name for name, field in Settings.model_fields.items() if field.default_factory} | {"xids", "reasons"}
    return {
        key: _without_empty(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not (value is None and key in sections)
    }


def _in_configmap(objects: list[Any], place: str) -> tuple[str, str]:
    maps = [item for item in objects if isinstance(item, dict) and item.get("kind") == "ConfigMap"]
    ours = [m for m in maps if isinstance(m.get("metadata"), dict) and m["metadata"].get("name") == CONFIGMAP]
    if len(ours or maps) != 1:
        raise BackstopError(f"{place}: expected one ConfigMap named {CONFIGMAP}, found {len(ours)}")
    data = (ours or maps)[0].get("data")
    if isinstance(data, dict):
        key = next(iter(data)) if len(data) == 1 else KEY
        if isinstance(data.get(key), str):
            return key, data[key]
    raise BackstopError(f"{place}: the ConfigMap has no text under data.{KEY}")


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"] if part != "[key]"]
    if first["type"] == "extra_forbidden":
        known = Settings().model_dump(by_alias=True)
        keys = [*known, *(f"{name}.{key}" for name, v in known.items() if isinstance(v, dict) for key in v)]
        near = difflib.get_close_matches(".".join(path), keys, n=1)
        cause = f"unknown key; did you mean {near[0]}?" if near else "unknown key"
    elif first["type"] == "too_short":
        cause = "should not be empty"
    else:
        rule = first["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("tuple", "list")
        if path[-1:] == ["version"]:
            rule = "should be a version such as v1.12.1"
        cause = f"{rule}, not {printable(repr(first['input']), 60)}"
    return printable(f"{'.'.join(path)}: {cause}")


class LiveSettings:
    """The settings in force. A bad edit keeps the last good ones."""

    def __init__(self, path: Path | None, last_good: Path | None = None) -> None:
        self._path, self.error = path, ""
        self.current = self._stated = Settings()
        self.pause: pause.Pause | None = None
        self.text: str | None = None
        """What `current` was read from."""
        self._stamp = self._stat()
        try:
            self._read(path)
        except BackstopError as error:
            if not (last_good and last_good.exists()):
                raise
            self._read(last_good)
            self._refuse(error)

    def _read(self, path: Path | None) -> None:
        if path:
            text = documents.read_text(path)
            self._stated, self.text, self.error = parse(text, str(path)), text, ""
            self.current = pause.applied(self._stated, self.pause)

    def set_pause(self, latest: pause.Pause | None) -> None:
        if latest != self.pause:
            self.pause, self.current = latest, pause.applied(self._stated, latest)
            log.info("paused" if self.current.is_paused else "resumed")

    def _refuse(self, error: BackstopError) -> None:
        self.error = str(error)
        log.error("settings refused; keeping the last good ones", cause=self.error)

    def refusal(self, about: Ref) -> Notice:
        return Notice(about, "SettingsRefused", f"{self.error}. The last good settings stay", self.error)

    def _stat(self) -> tuple[int, int, int] | None:
        try:
            info = self._path.stat() if self._path else None
        except OSError:
            return None
        return (info.st_ino, info.st_mtime_ns, info.st_size) if info else None

    async def follow(self, changed: Callable[[], None]) -> None:
        settling = self._stamp
        while self._path:
            pause = min(RELOAD_SECONDS, self.current.detection.poll_interval)
            await asyncio.sleep(pause if settling == self._stamp else 0.05)
            stamp = self._stat()
            # A half-written file could be read as the defaults, so it is read only once it has stopped changing.
            if stamp == settling != self._stamp:
                self._stamp = stamp
                try:
                    self._read(self._path)
                except BackstopError as error:
                    self._refuse(error)
                else:
                    log.info("settings reloaded")
                changed()
            settling = stamp
