"""The shared planning's view of a cluster, with PodGroups for its Workloads."""

import dataclasses
from collections.abc import Mapping

from backstop_reconciler.planning import fit, outlook
from backstop_reconciler.planning.losses import Loss
from backstop_reconciler.planning.view import View
from backstop_reconciler.snapshot import Snapshot
from backstop_reconciler.volcano.model import Volcano, version


def of_groups(view: View, volcano: Volcano) -> tuple[View, Volcano]:
    """The setting names the version where the cluster does not."""
    stated = version(view.settings.volcano.version)
    volcano = dataclasses.replace(volcano, version=stated or volcano.version)
    return View(
        Snapshot(view.snapshot.nodes, volcano.index, state=view.snapshot.state), view.settings, view.now
    ), volcano


def room(view: View, losses: Mapping[str, Loss]) -> fit.Room:
    """Volcano does not seat waiting pods in order of arrival, so none is seated here."""
    return fit.Room(outlook.open_nodes(view, losses), view.index, fleet=view.snapshot.nodes)
