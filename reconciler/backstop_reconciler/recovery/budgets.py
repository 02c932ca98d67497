"""What disruption budgets allow. Kueue and Volcano stop pods without asking them, so we ask first."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from backstop_reconciler.model.kubernetes import Budget, Pod
from backstop_reconciler.model.queueing import Workload
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.placement import matching


def named(budget: Budget) -> str:
    return f"PodDisruptionBudget {budget.ref}"


class Budgets:
    """`leaves` says whether we are about to stop a job's pod. A budget's status shows that only seconds later."""

    def __init__(self, view: ClusterView, leaves: Callable[[Workload, Pod], bool]) -> None:
        self._view, self._leaves, self._all = view, leaves, view.index.surroundings.budgets

    def _over(self, pod: Pod) -> list[Budget]:
        if (key := ("budgets over", pod.namespace, pod.labels)) not in self._view.cache:
            self._view.cache[key] = [budget for budget in self._all[pod.namespace] if matching.covers(budget, pod)]
        found: list[Budget] = self._view.cache[key]
        return found

    def _counts(self, pod: Pod) -> bool:
        """Whether it is Ready and will stay."""
        job = self._view.workload_of(pod)
        return pod.placed and pod.ready and not (job and (self._leaves(job, pod) or not (job.running or job.over)))

    def spare(self, budget: Budget) -> int:
        if not budget.allowed:
            return 0
        if (key := ("pods under", budget)) not in self._view.cache:
            pods = self._view.index.surroundings.candidates(budget.selector or ())
            self._view.cache[key] = [pod for pod in pods if matching.covers(budget, pod)]
        return min(budget.allowed, sum(map(self._counts, self._view.cache[key])) - budget.desired)

    def cost(self, pods: Iterable[Pod]) -> Counter[Budget]:
        """How many Ready pods each budget would lose."""
        return Counter(budget for pod in pods if pod.placed and pod.ready for budget in self._over(pod))

    def cost_of(self, workload: Workload) -> Mapping[Budget, int]:
        return self.cost(self._view.pods_of[workload.uid]) if self._all[workload.ref.namespace] else {}

    def against(self, pods: Collection[Pod], broken: Collection[Pod] = ()) -> Budget | None:
        """A budget that forbids stopping these pods, unless all its pods among them are broken anyway."""
        lost = {pod.uid for pod in broken}
        healthy, whole = self.cost(pod for pod in pods if pod.uid not in lost), self.cost(pods)
        return next((budget for budget in healthy if whole[budget] > self.spare(budget)), None)

    def evictable(self, pods: Iterable[Pod]) -> tuple[list[Pod], Budget | None]:
        """Those that the Eviction API would let go now, and a budget that holds back one of the others."""
        found, blocker, spent = [], None, Counter[Budget]()
        for pod in pods:
            over = self._over(pod) if pod.accepted else []
            # The API refuses any pod that has two budgets.
            asks = len(over) > 1 or (over and (pod.ready or not over[0].lets_unready_go))
            if asks and (len(over) > 1 or spent[over[0]] >= over[0].allowed):
                blocker = over[0]
            else:
                found.append(pod)
                spent.update(over if asks else ())
        return found, blocker
