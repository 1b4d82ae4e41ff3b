"""Events to one summary: steps, tasks, ops, transfers, critical path and findings."""
