"""The part of the index that rules about pods need: pods by label, anti-affinity, volumes, budgets and former pods."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from backstop_reconciler.model.groups import Groups
from backstop_reconciler.model.kubernetes import Budget, Claim, DaemonSet, Peers, Pod, Requirement, Volume

MAX_LABEL_KEYS = 32
POD_SET_LABEL = "kueue.x-k8s.io/podset"


class Surroundings:
    def __init__(self, pods: Mapping[str, Pod]) -> None:
        self._pods = pods
        self.namespaces: Mapping[str, Mapping[str, str]] = {}
        """Labels by name, of those that could be read."""
        self.claims: dict[str, dict[str, Claim]] = {}
        """By namespace and name."""
        self.reads_claims = True
        self.volumes: dict[str, Volume] = {}
        self.budgets: Groups[Budget] = Groups()
        """By namespace."""
        self.daemon_sets: dict[str, DaemonSet] = {}
        """By UID."""
        self.repelling: Groups[Pod] = Groups()
        """The pods on nodes, by each term of their required anti-affinity."""
        self.former: dict[str, dict[str, Pod]] = {}
        """By Workload's UID and name: deleted pods that have no successor yet. They show what their template lacks."""
        self._labelled: dict[str, Groups[Pod]] = {}

    def borrow_from(self, other: "Surroundings") -> None:
        """A scheduler's own index has only pods and jobs put into it."""
        self.namespaces, self.claims, self.volumes = other.namespaces, other.claims, other.volumes
        self.budgets = other.budgets

    def labelled(self, key: str, value: str) -> Collection[Pod]:
        """The pods on nodes with this label. A key is indexed only once a rule has asked for it."""
        if key not in self._labelled:
            if len(self._labelled) >= MAX_LABEL_KEYS:
                del self._labelled[next(iter(self._labelled))]
            found = Groups[Pod]()
            for pod in self._pods.values():
                if pod.occupies and (label := pod.labels.get(key)) is not None:
                    found.set(label, pod.uid, pod)
            self._labelled[key] = found
        return self._labelled[key][value]

    def put_pod(self, pod: Pod, value: Pod | None) -> None:
        if pod.occupies:
            for term in pod.placement.rules.apart:
                self.repelling.set(term.of(pod.namespace, pod.labels), pod.uid, value)
            for key, found in self._labelled.items():
                if (label := pod.labels.get(key)) is not None:
                    found.set(label, pod.uid, value)

    def anti_affinity_terms(self) -> Collection[Peers]:
        return [term for term in self.repelling.keys() if isinstance(term, Peers)]  # noqa: SIM118

    def put_claim(self, old: Claim | None, new: Claim | None) -> None:
        if old and (here := self.claims.get(old.namespace)) and here.get(old.name) == old:
            del here[old.name]
            if not here:
                del self.claims[old.namespace]
        if new:
            self.claims.setdefault(new.namespace, {})[new.name] = new

    def put_volume(self, old: Volume | None, new: Volume | None) -> None:
        if old and self.volumes.get(old.name) == old:
            del self.volumes[old.name]
        if new:
            self.volumes[new.name] = new

    def put_budget(self, old: Budget | None, new: Budget | None) -> None:
        for budget, value in ((old, None), (new, new)):
            if budget:
                self.budgets.set(budget.ref.namespace, budget.ref.uid, value)

    def put_daemon_set(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if old:
            self.daemon_sets.pop(old.ref.uid, None)
        if new:
            self.daemon_sets[new.ref.uid] = new

    def candidates(self, selector: Iterable[Requirement]) -> Iterable[Pod]:
        """The pods on nodes that the selector may match. One of its rules is looked up, where one can be."""
        if rule := next((rule for rule in selector if rule.operator == "In"), None):
            return (pod for value in set(rule.values) for pod in self.labelled(rule.key, value))
        return (pod for pod in self._pods.values() if pod.occupies)

    def claim(self, namespace: str, name: str) -> Claim | None:
        return self.claims.get(namespace, {}).get(name)

    def scratch_roams(self, pod: Pod) -> bool:
        """Whether any node can use its ephemeral volumes. Its successor gets new ones, which will be like them."""
        claims = (self.claim(pod.namespace, f"{pod.name}-{name}") for name in pod.placement.rules.scratch)
        return all(claim and (volume := self.volumes.get(claim.volume)) and not volume.is_tied for claim in claims)

    def pod_left(self, workload: str, pod: Pod) -> None:
        if pod.placement.rules.scratch and self.scratch_roams(pod):
            # The claims of ephemeral volumes are deleted with their pod.
            pod = replace(pod, placement=replace(pod.placement, rules=pod.placement.rules._replace(scratch=())))
        self.former.setdefault(workload, {})[pod.name] = pod

    def pod_came(self, workload: str, pod: Pod) -> None:
        """A new pod succeeds the former pod of the same name, or else the oldest of its pod set."""
        if former := self.former.get(workload):
            pod_set = pod.labels.get(POD_SET_LABEL)
            alike = (name for name, old in former.items() if pod_set in (None, old.labels.get(POD_SET_LABEL, pod_set)))
            former.pop(pod.name if pod.name in former else next(alike, ""), None)
            if not former:
                del self.former[workload]
