"""The set-ups that the planner's tests start from."""

from backstop_reconciler.model.kubernetes import PodLossPolicy
from backstop_sandbox.objects import queue
from tests.support.planner.build import GPU, Cluster

QUEUES = (*queue("own", 32), *queue("lend", 0))
CPU_BORROWER = (*queue("own", 32, cpu=0), *queue("lend", 0))
DEACTIVATING = {"requeueBy": "deactivation"}


def standard(*queues, **settings):
    """A gang on n0 and n1, an old borrower on n2 and a young one on n3."""
    cluster = Cluster(*(queues or QUEUES), **settings)
    cluster.job("gang", "own", ["n0", "n1"])
    cluster.job("old", "lend", ["n2"], age=90)
    cluster.job("young", "lend", ["n3"], age=50)
    return cluster


def failed(*queues, **settings):
    cluster = standard(*queues, **settings)
    cluster.fail("n0", "gang-0")
    return cluster


def withdraw(cluster, node, left):
    cluster.node(node, allocatable={**cluster.nodes[node].capacity, GPU: left})


def mendable(*queues, kind="Job", **settings):
    """As `failed`, with a gang whose broken pod may be replaced."""
    cluster = standard(*queues, **settings)
    cluster.job("gang", "own", ["n0", "n1"], kind=kind)
    if kind == "Job":
        cluster.owner("Job", "gang", restart="pod", pod_loss=PodLossPolicy(free=True))
    cluster.fail("n0", "gang-0")
    return cluster
