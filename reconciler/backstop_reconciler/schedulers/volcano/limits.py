"""The most that each Queue may use: its capability, cut by what the others are guaranteed and by its ancestors."""

from collections import Counter
from collections.abc import Iterator, Mapping

from backstop_core import quantity
from backstop_core.quantity import Amounts
from backstop_reconciler.model.index import total
from backstop_reconciler.schedulers.volcano.model import Config, Queue

ROOT = "root"


class Limits:
    """`cluster` is what all nodes have. It is empty if they are not known, and then only capabilities count."""

    def __init__(self, config: Config, queues: Mapping[str, Queue], cluster: Amounts) -> None:
        capacity = config.plugin("capacity")
        self._applies = bool(capacity or config.plugin("proportion"))
        self.is_tree = bool(capacity and capacity.settings.get("enableHierarchy") is True)
        self._queues, self._cluster = {name: q for name, q in queues.items() if name != ROOT}, cluster
        self._guaranteed: dict[str, Counter[str]] = {}
        for queue in self._queues.values():
            self._guaranteed.setdefault(self._parent(queue), Counter()).update(queue.guarantee)

    def _parent(self, queue: Queue) -> str:
        return queue.parent if self.is_tree else ""

    def line(self, name: str) -> Iterator[Queue]:
        """The queue and its ancestors. A cycle ends where it closes."""
        seen = set()
        while (queue := self._queues.get(name)) and name not in seen:
            seen.add(name)
            yield queue
            name = self._parent(queue)

    def unbacked(self) -> dict[str, tuple[int, int]]:
        """By resource: what the topmost queues are guaranteed, and the lesser amount that the nodes have."""
        promised = self._guaranteed.get("", Counter()) if self._cluster else {}
        return {name: (n, self._cluster.get(name, 0)) for name, n in promised.items() if n > self._cluster.get(name, 0)}

    def obstacle(self, name: str, needs: Amounts, allocated: Mapping[str, Amounts]) -> str:
        """Why the queue may not have so much more, whoever is evicted from other queues."""
        most, line = dict(self._cluster), list(self.line(name)) if self._applies else []
        for queue in reversed(line):
            others = self._guaranteed[self._parent(queue)] - Counter(queue.guarantee)
            shared, most = most, {k: max(n - others[k], queue.guarantee.get(k, 0)) for k, n in most.items()}
            most |= {k: min(n, most.get(k, n)) for k, n in queue.capability.items() if n or "/" in k}
            used = total(its for below, its in allocated.items() if any(q is queue for q in self.line(below)))
            for resource, amount in needs.items():
                is_capped = most.get(resource) == queue.capability.get(resource)
                # What only the nodes' size limits is judged on the nodes.
                is_limited = resource in most and (is_capped or most[resource] < shared[resource])
                if is_limited and used.get(resource, 0) + amount > most[resource]:
                    which = f"queue {name}" if queue.name == name else f"the parent queue {queue.name}"
                    limit = f"{quantity.show(resource, most[resource])} {resource}"
                    cause = f"its capability of {limit}" if is_capped else f"the {limit} that others' guarantees leave"
                    return f"it would take {which} past {cause}"
        return ""
