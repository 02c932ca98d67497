"""The watches of DRA's kinds. A cluster may serve none of them, and DeviceTaintRules in one of several versions."""

import functools
from collections.abc import Callable
from typing import Any

from backstop_core.api import collection_path
from backstop_core.kube import Kube
from backstop_core.mirror import Mirror
from backstop_reconciler.cluster.watches import Changed
from backstop_reconciler.model import dra
from backstop_reconciler.model.index import Index

DECODERS: dict[str, Callable[[bytes], Any]] = {
    "ResourceSlice": dra.resource_slice,
    **{kind: functools.partial(dra.device_claim, kind) for kind in ("ResourceClaim", "ResourceClaimTemplate")},
}


def putter(index: Index, kind: str) -> Changed:
    return index.devices.put_slice if kind == "ResourceSlice" else index.put_device_claim


class DraWatches:
    def __init__(self, kube: Kube, index: Index, telling: Callable[[Changed], Changed]) -> None:
        self._index = index
        self._rules = {
            api: Mirror(
                kube,
                collection_path(api, dra.RULE),
                functools.partial(dra.taint_rule, api),
                telling(lambda old, new: None),
            )
            for api in dra.RULE_APIS
        }
        self.mirrors: list[Mirror[Any]] = [
            *(
                Mirror(kube, collection_path(dra.API, k), read, telling(putter(index, k)))
                for k, read in DECODERS.items()
            ),
            *self._rules.values(),
        ]

    def settle(self) -> dict[tuple[str, str], Mirror[Any]]:
        """Hands the rules to the index. Returns their mirror by kind, for the replies to our writes."""
        # A watch that has broken for a moment keeps its place, or every fence that a rule stands in for would return.
        served = (api for api, m in self._rules.items() if m.synced or (m.items and m.error and m.error.status != 404))
        api = next(served, "")
        self._index.devices.use_rules(api, tuple(self._rules[api].items.values()) if api else ())
        return {(dra.GROUP, dra.RULE): self._rules[api]} if api else {}
