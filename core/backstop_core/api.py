"""Requests to the API server as plain values, so that code with no I/O can build them. kube.py sends them."""

from typing import Any, NamedTuple

from backstop_core.notices import Ref

Json = dict[str, Any]
MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"
JSON = "application/json"


def collection_path(api_version: str, kind: str, namespace: str = "") -> str:
    """Right only for a kind whose plural is regular, as it is for all kinds that we watch by name."""
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    name = kind.lower()
    plural = f"{name[:-1]}ies" if name.endswith("y") else f"{name}es" if name.endswith("s") else f"{name}s"
    return f"{root}{f'/namespaces/{namespace}' if namespace else ''}/{plural}"


class Write(NamedTuple):
    method: str
    about: Ref
    body: Json
    subresource: str = ""
    content_type: str = MERGE
    """Only a PATCH uses the content type."""
    manager: str = ""
    """A field manager of its own. An apply withdraws whatever the same manager applied before."""

    @property
    def path(self) -> str:
        collection = collection_path(self.about.api_version, self.about.kind, self.about.namespace)
        is_new = self.method == "POST" and not self.subresource
        return collection if is_new else f"{collection}/{self.about.name}{self.subresource}"
