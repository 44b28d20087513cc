"""Making another program's SQLite file a journal, in place and in one transaction.

The file keeps its rollback journal throughout, so a crash at any point leaves either the old file or
the whole new one, under the same inode. The next writable open switches it to WAL.
"""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

from journal.core.store import Session, Store
from journal.stores.sqlite.file import FileStore
from journal.stores.sqlite.file_session import FileSession
from journal.stores.sqlite.opening import create_tables

_TIMEOUT_SECONDS = 30


@contextmanager
def inspecting(location: str) -> Iterator[Session]:
    """Read any SQLite file, and leave it and its folder as they were."""
    store = FileStore(location, read_only=True, durability="full", timeout=_TIMEOUT_SECONDS)
    with closing(store), closing(store.begin_read()) as session:
        yield session


@contextmanager
def converting(location: str) -> Iterator[Session]:
    """Become a file's only writer. Read and drop its tables, `adopt` it, and commit, or nothing changes."""
    store = FileStore(location, read_only=False, durability="full", timeout=_TIMEOUT_SECONDS)
    with closing(store), closing(store.begin_write(_TIMEOUT_SECONDS)) as session:
        yield session


def adopt(location: str, session: Session) -> Store:
    """Make the file a journal, and return a store whose transactions are all part of this one."""
    create_tables(session)
    return _ConversionStore(location, session)


class _ConversionSession:
    """The conversion's transaction, which the journal that uses it can neither commit nor end."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def commit(self, topics: Collection[str]) -> None:
        pass

    def close(self) -> None:
        pass


class _ConversionStore(FileStore):
    def __init__(self, location: str, session: Session) -> None:
        super().__init__(location, read_only=True, durability="full", timeout=0)
        self._lent = cast(FileSession, _ConversionSession(session))

    def begin_read(self) -> FileSession:
        return self._lent

    def begin_write(self, timeout: float, *, statement: str = "") -> FileSession:
        return self._lent
