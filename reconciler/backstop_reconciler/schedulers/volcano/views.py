"""The shared planning's view of a cluster, with PodGroups for its Workloads."""

import dataclasses
from collections.abc import Mapping

from backstop_reconciler.fleet.losses import Loss, open_nodes
from backstop_reconciler.model.snapshot import Snapshot
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.model.volcano import Volcano, version
from backstop_reconciler.placement import fit


def of_groups(view: ClusterView, volcano: Volcano) -> tuple[ClusterView, Volcano]:
    """The setting names the version where the cluster does not."""
    stated = version(view.settings.volcano.version)
    volcano = dataclasses.replace(volcano, version=stated or volcano.version)
    whole = view.snapshot
    own = Snapshot(
        whole.nodes, volcano.index, state=whole.state, memo=whole.memo, minds_mode_labels=whole.minds_mode_labels
    )
    return ClusterView(own, view.settings, view.now), volcano


def room(view: ClusterView, losses: Mapping[str, Loss]) -> fit.Room:
    """Volcano does not seat waiting pods in order of arrival, so none is seated here."""
    return fit.Room(open_nodes(view, losses), view.index, fleet=view.node_index)
