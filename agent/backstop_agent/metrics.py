"""The agent's metrics."""

from collections import Counter

from backstop_agent.health import Health
from backstop_core.monitoring import Metrics, set_all


class AgentMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self._faults = self.gauge("agent_faults", "This node's faults.", "kind", "severity", "reason")
        self._blind = self.gauge("agent_blind", "1 for a source that cannot be read.", "source")
        self.fenced = self.gauge("agent_fenced", "1 while this node has our taint.")
        self.connected = self.gauge("agent_connected", "1 while the stream to the reconciler is up.")
        self.writes = self.counter("agent_node_writes_total", "Updates of this Node.", "result", "ok", "failed")

    def show(self, health: Health) -> None:
        set_all(self._faults, Counter((fault.kind, fault.severity, fault.reason) for fault in health.faults))
        set_all(self._blind, {(source,): bool(cause) for source, cause in health.blind.items()})
