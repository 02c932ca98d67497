"""Applies objects of any kind, and finds the manifests that we ship."""

from pathlib import Path
from typing import Any

import yaml

from backstop_core.api import APPLY, Json, collection_path
from backstop_core.kube import Kube

KUEUE = "kueue.x-k8s.io/v1beta2"


def shipped(name: str) -> list[Json]:
    """The objects of a file under deploy/, which a wheel carries inside this package."""
    here = Path(__file__).parent
    deploy = here / "deploy" if (here / "deploy").is_dir() else here.parents[1] / "deploy"
    return read(deploy / name)


def read(path: Path) -> list[Json]:
    loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return [item for item in yaml.load_all(path.read_text(), loader) if item]


def path(api_version: str, kind: str, namespace: str = "", name: str = "") -> str:
    return collection_path(api_version, kind, namespace) + (f"/{name}" if name else "")


def path_of(item: Json) -> str:
    meta = item["metadata"]
    return path(item["apiVersion"], item["kind"], meta.get("namespace", ""), meta["name"])


async def apply(kube: Kube, *items: Json) -> None:
    for item in items:
        await kube.request("PATCH", path_of(item), item, content_type=APPLY, query={"force": "true"})
