"""The journal in one SQLite file, through APSW."""

from journal.sqlite.layout import APPLICATION_ID
from journal.sqlite.opening import open_sqlite

__all__ = ["APPLICATION_ID", "open_sqlite"]
