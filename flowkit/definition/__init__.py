"""Declaring actions and flows, and the nodes that calling them makes. Nothing here imports an engine."""
