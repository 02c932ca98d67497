"""How `reclaim` places a gang from v1.14 on: pod by pod, all or nothing, and never on a node with no pod to evict."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.placement import fit
from backstop_reconciler.schedulers.volcano.victims import Candidate, Rules, asked


def walk(
    pods: Sequence[Pod], by_node: Mapping[str, Sequence[Candidate]], rules: Rules, room: fit.Room
) -> tuple[int, list[Candidate]]:
    """Returns how many of the pods find room, and the victims that this takes."""
    allocated = {name: Counter(amounts) for name, amounts in rules.allocated.items()}
    running = Counter(rules.running)
    rules = dataclasses.replace(rules, allocated=allocated, running=running)
    placed, victims = 0, []
    for node in sorted(by_node.keys() & room.nodes.keys()):
        staying, free = list(by_node[node]), Counter(room.nodes[node].allocatable)
        free.subtract(room.tenancy(node).used)
        while staying and placed < len(pods) and room.suitable(pods[placed].placement)(node):
            asks = asked(pods[placed])
            taken = list[Candidate]()
            for victim in rules.offer(asks, staying).victims:
                # v1.14 evicts one before it looks whether the pod fits.
                if (taken or rules.version >= (1, 15, 0)) and fit.slots(asks, free, {}):
                    break
                free.update(victim.pod.requests)
                taken.append(victim)
            if not fit.slots(asks, free, {}):
                break
            free.subtract(asks)
            for victim in taken:
                staying.remove(victim)
                allocated[victim.queue.name].subtract(victim.pod.requests)
                running[victim.group.workload.uid] -= 1
            placed += 1
            victims += taken
    return placed, victims
