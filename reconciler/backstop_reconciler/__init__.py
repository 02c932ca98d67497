"""The reconciler: watches fill a snapshot, a pure planner turns it into actions, one applier writes them."""

from backstop_core._aliases import keep_old_paths
from backstop_reconciler._moved import MOVED

keep_old_paths(__name__, MOVED)
