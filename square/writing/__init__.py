"""Changing a square in a write transaction, and the operations that may have to wait before they can."""
