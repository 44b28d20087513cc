"""Everything the journal refuses. Each message is one line that names the cause and the fix."""


class JournalError(Exception):
    """The base of every error that the journal raises."""


class Unavailable(JournalError):
    """The journal cannot be opened or used as asked. Nothing was changed."""


class Missing(Unavailable):
    """There is no journal at the location."""


class Foreign(Unavailable):
    """The location holds something that is not a journal."""

    def __init__(self, message: str, *, application_id: int | None = None) -> None:
        super().__init__(message)
        self.application_id = application_id


class ReadOnly(Unavailable):
    """A write was asked of a journal that cannot take one."""

    @classmethod
    def by_permissions(cls, location: str) -> "ReadOnly":
        """Return the error for a file that this user may not write."""
        return cls(f"{location} or its folder is read-only: make them writable, or use a copy")


class TooNew(Unavailable):
    """The journal, a projection or an event was written by newer code than this."""


class Closed(Unavailable):
    """A journal was used after `close`, or a transaction after its block."""


class Displaced(JournalError):
    """One of an open journal's files was deleted, moved, replaced or overwritten. It must be opened again.

    A commit that raises this is not acknowledged, though it may be found, whole, in the file that was moved.
    """


class Damaged(JournalError):
    """What is stored is not what was written."""

    @classmethod
    def without_head(cls, location: str) -> "Damaged":
        """Return the error for a journal whose head row is missing or unreadable."""
        return cls(f"{location} has lost its head row: restore a backup, or run `journal salvage`")


class LockTimeout(JournalError):
    """Another writer kept the write lock past the deadline."""

    @classmethod
    def held_by(cls, who: str, location: str, timeout: float) -> "LockTimeout":
        """Return the error for a wait that ran out behind `who`."""
        return cls(
            f"{who} has held the write lock of {location} for over {timeout:g} s: look for a stopped "
            "process or slow work inside `with journal.write()`, or raise `timeout`"
        )


class StorageFailed(JournalError):
    """The disk or the database failed. The transaction was rolled back.

    If only its last sync failed, and the process dies before another commit, it may yet be found, whole.
    """


class ConnectionLost(StorageFailed):
    """The server's connection dropped, and the transaction could not go on. Another may well succeed."""


class OutcomeUnknown(JournalError):
    """The connection dropped during a commit, and the server did not come back in time to say how it went."""


class NestedTransaction(JournalError):
    """A thread asked for a write transaction while it held one."""


class BadStatement(JournalError):
    """An SQL statement is wrong, breaks a constraint, or is not allowed where it ran."""


class BadDefinition(JournalError, TypeError):
    """An event class, an upcaster or a projection is declared in a way that cannot work."""


class Unstorable(JournalError, ValueError):
    """A value would not come back equal and of its declared type."""


class Unreadable(JournalError):
    """A stored event is intact, but does not fit the class or the upcasters given for it."""


class BadImport(JournalError, ValueError):
    """A file is not a whole and unchanged export. Nothing was imported."""


class VersionConflict(JournalError):
    """A stream was not at the version that the writer expected."""

    def __init__(self, stream: str, expected: int, actual: int) -> None:
        super().__init__(stream, expected, actual)
        self.stream = stream
        self.expected = expected
        self.actual = actual

    def __str__(self) -> str:
        return (
            f"stream {self.stream!r} is at version {self.actual}, not {self.expected}: "
            "read it again and decide again"
        )
