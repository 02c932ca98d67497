"""A cluster whose history is kept as the reconciler keeps it, with every incident passing through JSON."""

import json

from backstop_core import stored
from backstop_reconciler.history import archive, recording
from backstop_reconciler.model.actions import Plan
from backstop_reconciler.model.incidents import moment
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import history, summary


class Recorded:
    def __init__(self, cluster):
        self.cluster, self.archive, self.writes = cluster, archive.Archive(), 0

    def note(self, plan=None):
        view = ClusterView(self.cluster.take(), self.cluster.settings, self.cluster.now)
        for _, incident in list(recording.changes(view, plan or Plan(), self.archive)):
            item = {"metadata": {"name": incident.name}, "spec": json.loads(stored.write(incident))}
            self.archive.put(self.archive.entries.get(incident.name), archive.entry(json.dumps(item).encode()))
            self.writes += 1

    def step(self, after=0):
        plan = self.cluster.step(after)
        self.note(plan)
        writes = self.writes
        self.note(plan)
        assert self.writes == writes, "the same snapshot changed an incident again"

    def incidents(self, node=None, since=None, namespace=None):
        return history.selected(map(self.archive.get, self.archive.entries), node, since, namespace)

    def described(self):
        return [history.described(incident, moment(self.cluster.now)) for incident in self.incidents()]

    def summary(self):
        return summary.summary(self.incidents(), moment(self.cluster.now))
