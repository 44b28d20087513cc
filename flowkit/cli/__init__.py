"""The `flowkit` command."""

from flowkit.cli.program import main

__all__ = ["main"]
