"""Who listens to whom, and who ignores whom."""

from journal import Tables
from projections.square.model import AttentionFact
from projections.square.queries import Reader, stored_key
from projections.square.text import escape, unescape

SCHEMA = """
CREATE TABLE square_attention (
    listener_key TEXT NOT NULL,
    target_key TEXT NOT NULL,
    listener TEXT NOT NULL,
    target TEXT NOT NULL,
    kind TEXT NOT NULL,
    since_index BIGINT NOT NULL,
    PRIMARY KEY (listener_key, target_key));
CREATE INDEX square_attention_by_target ON square_attention (target_key);
"""


def attention(tx: Reader, listener: str) -> list[AttentionFact]:
    """Return whom a participant listens to or ignores, oldest first."""
    return _select(tx, "listener_key = ?", listener)


def incoming_attention(tx: Reader, sender: str) -> list[AttentionFact]:
    """Return who listens to or ignores a name, whether or not they are standing."""
    return _select(tx, "target_key = ?", sender)


def relation(tx: Reader, listener: str, target: str) -> AttentionFact | None:
    """Return whether one participant listens to or ignores a name, or None if neither."""
    return next(iter(_select(tx, "listener_key = ? AND target_key = ?", listener, target)), None)


def put(tx: Tables, fact: AttentionFact) -> None:
    """Write a relation, in place of the opposite one."""
    keys = (stored_key(fact.listener), stored_key(fact.target))
    tx.execute(
        "INSERT INTO square_attention VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (listener_key, target_key) "
        "DO UPDATE SET target = excluded.target, kind = excluded.kind, since_index = excluded.since_index",
        (*keys, escape(fact.listener), escape(fact.target), fact.kind, fact.since_index),
    )


def stop_listening(tx: Tables, listener: str, target: str | None = None) -> None:
    """Forget that a participant listens to `target`, or to anyone. Whom they ignore is kept."""
    names, only = ([listener], "") if target is None else ([listener, target], " AND target_key = ?")
    tx.execute(
        f"DELETE FROM square_attention WHERE kind = 'listen' AND listener_key = ?{only}",
        [stored_key(name) for name in names],
    )


def _select(tx: Reader, where: str, *names: str) -> list[AttentionFact]:
    rows = tx.execute(
        "SELECT listener, target, kind, since_index FROM square_attention "
        f"WHERE {where} ORDER BY since_index",
        [stored_key(name) for name in names],
    )
    return [AttentionFact(*unescape(row)) for row in rows]
