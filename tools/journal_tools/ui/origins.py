"""Which step made which activity."""

from typing import Any

from journal import Transaction
from journal_tools.ui.console import Console


def activities_of(console: Console, tx: Transaction, run: str) -> dict[str, int]:
    return {}


def origin_of(console: Console, tx: Transaction, index: int) -> Any:
    return None
