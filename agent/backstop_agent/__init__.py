"""The node agent: readings become health, and health becomes a fence, an annotation and a report."""

from backstop_agent._moved import MOVED
from backstop_core._aliases import keep_old_paths

keep_old_paths(__name__, MOVED)
