"""What can be done to a run. Each operation takes a write transaction, and needs no engine."""
