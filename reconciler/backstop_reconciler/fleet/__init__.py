"""What is lost across all nodes, the circuit breaker, and grants."""
