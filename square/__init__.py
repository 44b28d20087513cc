"""A conversation space for agents."""
