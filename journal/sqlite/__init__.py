"""The journal in one SQLite file, through APSW."""

from journal.sqlite.opening import APPLICATION_ID, open_sqlite

__all__ = ["APPLICATION_ID", "open_sqlite"]
