"""NVLink domains. The nodes of one share a fabric, so one fault can show on all of them."""

from collections.abc import Mapping

from backstop_core.settings import Settings

NO_CLUSTER = "00000000-0000-0000-0000-000000000000"
"""NVML gives this cluster UUID on every machine whose fabric ends at its own chassis."""


def named(labels: Mapping[str, str], settings: Settings) -> str:
    """The name of a node's domain, or nothing if it shares its fabric with no other node."""
    value = labels.get(settings.recovery.domain_label, "")
    return "" if value.startswith(NO_CLUSTER) else value


def counted_as(node: str, labels: Mapping[str, str], settings: Settings) -> str:
    """The same for all nodes whose failures count as one. No label's value has a slash."""
    return named(labels, settings) or f"/{node}"
