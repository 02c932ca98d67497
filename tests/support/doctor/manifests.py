"""Manifests as people write them, leaning on the schedulers' defaults, for a cluster of four nodes of 8 GPUs."""

import random

from backstop_sandbox.objects import QUEUE_LABEL, job, queue
from tests.support.planner import volcano_objects
from tests.support.planner.volcano_objects import GPU

FEWEST = "kueue.x-k8s.io/job-min-parallelism"


def priority_class(name, value, default=False):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return {**kind, "metadata": {"name": name}, "value": value, "globalDefault": default}


def unlabelled(item):
    del item["metadata"]["labels"][QUEUE_LABEL]
    return item


def shrinking(item, fewest):
    item["metadata"]["annotations"] = {FEWEST: str(fewest)}
    return item


def for_kueue(seed):
    """Returns the priority classes, the queues and the Jobs."""
    dice = random.Random(seed)
    classes = [priority_class("low", 10), priority_class("usual", 100, dice.random() < 0.7), priority_class("top", 999)]
    names, queues, jobs = [dice.choice(["default", "default", "first"]), "second"], [], []
    for name in names:
        preemption = {
            "reclaimWithinCohort": dice.choice(["Any", "Never", "LowerPriority"]),
            "withinClusterQueue": dice.choice(["Never", "LowerPriority"]),
        }
        strategy, cohort = dice.choice(["StrictFIFO", "BestEffortFIFO"]), dice.choice(["all", "all", name])
        queues += queue(name, dice.choice([8, 12, 16]), cohort=cohort, preemption=preemption, queueingStrategy=strategy)
    for index in range(dice.randint(4, 7)):
        pods, pod = (
            dice.choice([1, 1, 2, 3, 5]),
            dice.choice([{}, {}, *({"priorityClassName": n} for n in ("low", "top"))]),
        )
        item = job(f"job{index}", dice.choice(names), pods, dice.choice([2, 4, 4, 8]), pod)
        item = shrinking(item, dice.randrange(1, pods)) if pods > 1 and dice.random() < 0.4 else item
        jobs.append(unlabelled(item) if dice.random() < 0.3 else item)
    return classes, queues, jobs


def with_capacity(tree):
    return volcano_objects.configuration(
        ["priority", "gang", "conformance"],
        ["predicates", {"name": "capacity", "enableHierarchy": tree}, "nodeorder"],
        actions="enqueue, allocate, backfill",
    )


def for_volcano(seed):
    """Returns the scheduler's configuration, the Queues and the Jobs."""
    dice = random.Random(seed)
    tree = dice.random() < 0.5

    def some_queue(name, **spec):
        guarantee, deserved, capability = sorted(dice.choice([0, 4, 8, 8, 16, 24]) for _ in range(3))
        if dice.random() < 0.1:
            deserved = capability + 4
        amounts = {"deserved": {GPU: deserved}, "guarantee": {"resource": {GPU: guarantee}}}
        amounts |= {"capability": {GPU: capability}} if dice.random() < 0.6 else {}
        return volcano_objects.queue(name, **(amounts if dice.random() < 0.8 else {}), **spec)

    queues = [some_queue("q-other")]
    if tree:
        queues.append(volcano_objects.queue("q-parent", capability={GPU: dice.choice([16, 24, 32])}))
        queues[-1]["spec"] |= dice.choice([{}, {"deserved": {GPU: 16}, "guarantee": {"resource": {GPU: 16}}}])
    queues += [some_queue(name, **({"parent": "q-parent"} if tree else {})) for name in ("q-first", "q-second")]
    jobs = []
    for index in range(dice.randint(1, 4)):
        name, pods = dice.choice(queues + queues[-2:])["metadata"]["name"], dice.choice([1, 1, 2, 3])
        item = volcano_objects.vcjob(f"job{index}", name, pods, dice.choice([2, 4, 4, 8, 8, 16]))
        item["spec"]["minAvailable"] = dice.choice([pods] * 6 + [1, pods + 1])
        jobs.append(item)
    return with_capacity(tree), queues, jobs
