"""Signals and messages that have reached a run. Rows point into its stream, where the values are."""

import math
from collections.abc import Iterator
from hashlib import sha256

from journal import Tables, Transaction
from projections.flows import events as e
from projections.flows.events import run_of, stream_of
from projections.flows.projection import PROJECTION

_INDEXED_BYTES = 2670
"""How much text PostgreSQL is certain to fit in an index entry of three columns."""


def signal(tx: Transaction, run: str, name: str, by: float = math.inf) -> e.Signalled | None:
    """Return the signal that completed a wait point, unless it came after the time `by`."""
    for (version,) in tx.execute("SELECT version FROM flow_signals WHERE run = ? AND name = ?", (run, name)):
        record = tx.event(stream_of(run), version)
        if record and record.at <= by and isinstance(record.event, e.Signalled):
            return record.event
    return None


def next_message(
    tx: Transaction, run: str, name: str, by: float = math.inf
) -> tuple[int, e.MessageSent] | None:
    """Return the oldest message not yet taken, with its stream version, unless it came after `by`."""
    [(version,)] = tx.execute(
        "SELECT min(version) FROM flow_messages WHERE run = ? AND name = ?", (run, name)
    )
    record = None if version is None else tx.event(stream_of(run), version)
    if record and record.at <= by and isinstance(record.event, e.MessageSent):
        return version, record.event
    return None


def queued_names(tx: Transaction, run: str) -> Iterator[str]:
    """Yield each name of which a run has a message that is not yet taken."""
    [(name,)] = tx.execute("SELECT min(name) FROM flow_messages WHERE run = ?", (run,))
    while name is not None:
        yield name
        [(name,)] = tx.execute("SELECT min(name) FROM flow_messages WHERE run = ? AND name > ?", (run, name))


def was_sent(tx: Transaction, run: str, name: str, key: str) -> bool:
    """Return whether a message with this key has been sent before."""
    sql = "SELECT 1 FROM flow_message_keys WHERE run = ? AND name = ? AND message_key IN (?, ?)"
    # Format 1 allows a file to hold even the longest key as it is.
    return bool(tx.execute(sql, (run, name, key, _indexed(run, name, key))))


def _indexed(run: str, name: str, key: str) -> str:
    """Return a key, or its digest if it is too long to index. No key starts with a tab."""
    fits = len(f"{run}{name}{key}".encode()) <= _INDEXED_BYTES
    return key if fits else f"\t{sha256(key.encode()).hexdigest()}"


@PROJECTION.on(e.Signalled)
def _signal(tx: Tables, event: e.Signalled) -> None:
    tx.execute(
        "INSERT INTO flow_signals VALUES (?, ?, ?)", (run_of(tx.record.stream), event.name, tx.record.version)
    )


@PROJECTION.on(e.SignalRefused)
def _refuse_signal(tx: Tables, event: e.SignalRefused) -> None:
    tx.execute("DELETE FROM flow_signals WHERE run = ? AND name = ?", (run_of(tx.record.stream), event.name))


@PROJECTION.on(e.MessageSent)
def _send(tx: Tables, event: e.MessageSent) -> None:
    run = run_of(tx.record.stream)
    tx.execute("INSERT INTO flow_messages VALUES (?, ?, ?)", (run, event.name, tx.record.version))
    if event.key is not None:
        key = _indexed(run, event.name, event.key)
        tx.execute("INSERT INTO flow_message_keys VALUES (?, ?, ?)", (run, event.name, key))


@PROJECTION.on(e.MessageTaken)
def _take(tx: Tables, event: e.MessageTaken) -> None:
    tx.execute(
        "DELETE FROM flow_messages WHERE run = ? AND name = ? AND version = ?",
        (run_of(tx.record.stream), event.name, event.sent),
    )


@PROJECTION.on(e.MessageReturned)
def _give_back(tx: Tables, event: e.MessageReturned) -> None:
    tx.execute(
        "INSERT INTO flow_messages VALUES (?, ?, ?)", (run_of(tx.record.stream), event.name, event.sent)
    )
