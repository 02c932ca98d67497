"""Large clusters with no GPU free, for the tests that count the planner's work and the benchmark that times it."""

import random

from backstop_sandbox.objects import queue
from tests.support.planner.build import Cluster


def empty(nodes, cpu=True, others=()):
    """The queue `own` has a quota for every GPU. With no `cpu` it borrows that, so Kueue reclaims nothing for it."""
    queues = (*queue("own", 8 * nodes, cpu=64 * nodes * cpu), *queue("lend", 0, cpu=64 * nodes))
    return Cluster(*queues, *others, nodes=nodes, breaker={"nodes": 1000})


def lend(cluster, nodes, pods=1, each=8):
    """Puts `each` borrowed 1-GPU pods on each node. A borrower's pods lie on random nodes, and its age is random."""
    chance = random.Random(1)
    places = [f"n{index}" for index in nodes for _ in range(each)]
    chance.shuffle(places)
    for start in range(0, len(places), pods):
        cluster.job(f"b{start}", "lend", places[start : start + pods], gpus=1, age=chance.uniform(10, 90))


def one_gang(nodes, pods, borrower_pods=1, **more):
    """A gang of whole nodes, and borrowers on all the others."""
    cluster = empty(nodes, **more)
    cluster.job("gang", "own", [f"n{index}" for index in range(pods)])
    lend(cluster, range(pods, nodes), borrower_pods)
    return cluster


def many_jobs(nodes, jobs, pinned=False, **more):
    """Jobs of one whole node. With `pinned`, each other node has a guaranteed 1-GPU pod, so none can be cleared."""
    cluster = empty(nodes, **more)
    for index in range(jobs):
        cluster.job(f"job{index}", "own", [f"n{index}"])
    for index in range(jobs, nodes) if pinned else ():
        cluster.job(f"pin{index}", "own", [f"n{index}"], gpus=1)
    lend(cluster, range(jobs, nodes), each=8 - pinned)
    return cluster


def beside_another_cohort(nodes, jobs):
    """As `many_jobs`, with two more nodes for a cohort of its own. Its job `apart` is on the first of them."""
    cluster = many_jobs(nodes, jobs, others=queue("other", 16, cohort="other"))
    for name in ("x0", "x1"):
        cluster.node(name)
    cluster.job("apart", "other", ["x0"])
    return cluster


def fail(cluster, count):
    """Breaks the first nodes, each under the pod that has all its GPUs."""
    for index in range(count):
        [pod] = cluster.index.pods_on[f"n{index}"]
        cluster.fail(pod.node, pod.name)
    return cluster
