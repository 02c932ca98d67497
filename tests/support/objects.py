"""Kubernetes objects that several tests share."""

from backstop_core import names
from backstop_core.api import Json


def ignored(item: Json) -> Json:
    labels = {**item["metadata"].get("labels", {}), names.IGNORE_LABEL: "true"}
    return {**item, "metadata": {**item["metadata"], "labels": labels}}
