"""The end of each of a run's streams, as it is shown."""

from collections import defaultdict
from typing import NamedTuple

import msgspec

from flowkit.runs.streams import latest_items
from journal import Transaction
from journal_tools.ui.rendering import as_json, ending
from projections.flows import streams

MOST_SHOWN = 3
_MOST_BYTES = 40_000


class Tail(NamedTuple):
    """What a stream's steps have lately written: text run together, and any other item on its own line."""

    name: str
    total: int
    shown: int
    texts: list[str]
    """One for each step."""


def read(tx: Transaction, run: str, chosen: str) -> tuple[list[str], list[Tail]]:
    """Return the names of a run's streams, and the tail of the chosen one, or else of the first few."""
    names = sorted(streams.names(tx, run))
    return names, [_tail(tx, run, name) for name in ([chosen] if chosen in names else names[:MOST_SHOWN])]


def _tail(tx: Transaction, run: str, name: str) -> Tail:
    items = latest_items(tx, run, name, _MOST_BYTES)
    by_step: dict[str, list[str]] = defaultdict(list)
    for item in items:
        is_text = bytes(item.value).startswith(b'"')
        by_step[item.step].append(
            msgspec.json.decode(item.value) if is_text else f"{as_json(item.value, 0)}\n"
        )
    texts = [ending("".join(parts), _MOST_BYTES) for parts in by_step.values()]
    return Tail(name, streams.last_offset(tx, streams.items_stream(run, name)), len(items), texts)
