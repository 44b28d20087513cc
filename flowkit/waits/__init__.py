"""The ways in which a run waits."""
