"""Leases say who is alive and what they hold. They are not part of the log, and are safe to lose."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from journal.core.store import Row

_SELECT = "SELECT name, holder, renewed_at, expires_at, note FROM journal_leases WHERE kind = ?"


class Lease(NamedTuple):
    """A claim on a name. Its times are on the clock of `Leases.now`."""

    name: str
    holder: str
    renewed_at: int
    expires_at: int
    note: str = ""


class Leases:
    """The leases of one kind, as one transaction sees them. Expired ones stay until removed."""

    def __init__(self, kind: str, now: int, execute: Callable[[str, Sequence[object]], list[Row]]) -> None:
        self.now = now
        """The time to judge and renew leases by, which all processes share."""
        self._kind = kind
        self._execute = execute

    def get(self, name: str) -> Lease | None:
        """Return the lease on a name."""
        rows = self._execute(f"{_SELECT} AND name = ?", (self._kind, name))
        return Lease(*rows[0]) if rows else None

    def all(self) -> list[Lease]:
        """Return every lease, by name."""
        return [Lease(*row) for row in self._execute(f"{_SELECT} ORDER BY name", (self._kind,))]


class WritableLeases(Leases):
    """Leases in a write transaction."""

    def put(self, lease: Lease) -> None:
        """Take or renew a lease, whoever held it."""
        self._execute(
            "INSERT INTO journal_leases VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (kind, name) DO UPDATE SET "
            "holder = excluded.holder, renewed_at = excluded.renewed_at, "
            "expires_at = excluded.expires_at, note = excluded.note",
            (self._kind, *lease),
        )

    def remove_expired(self) -> None:
        """Remove every lease that has run out."""
        self._execute("DELETE FROM journal_leases WHERE kind = ? AND expires_at < ?", (self._kind, self.now))

    def remove(self, name: str, holder: str) -> bool:
        """Give up a lease if `holder` still has it, and say whether it did."""
        sql = "DELETE FROM journal_leases WHERE kind = ? AND name = ? AND holder = ? RETURNING name"
        return bool(self._execute(sql, (self._kind, name, holder)))
