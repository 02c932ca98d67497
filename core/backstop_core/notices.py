"""Things to tell people, as values. events.py writes them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Ref:
    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def group_kind(self) -> tuple[str, str]:
        """Several API groups have a kind named Job, Queue or PodGroup."""
        return self.group, self.kind

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


@dataclass(frozen=True, slots=True)
class Notice:
    about: Ref
    reason: str
    message: str
    key: str = ""
    """Notices with the same object, reason and key are one notice."""
    warning: bool = True

    @property
    def namespace(self) -> str:
        """Where its Event is kept. Kubernetes puts those about a Node or a ClusterQueue in `default`."""
        return self.about.namespace or "default"
