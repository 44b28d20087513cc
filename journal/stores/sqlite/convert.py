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


@contextmanager
def inspecting(location: str, timeout: float = 30) -> Iterator[Session]:
    """Read any SQLite file, and leave it and its folder as they were."""
    store = FileStore(location, read_only=True, durability="full", timeout=timeout)
    with closing(store), closing(store.begin_read()) as session:
        yield session


class Conversion:
    """A file under its write lock. Read and drop its tables through `session`, then `adopt` it."""

    def __init__(self, location: str, session: Session) -> None:
        self.session = session
        self.adopted = False
        self._location = location

    def adopt(self) -> Store:
        """Make the file a journal, and return a store whose transactions are all part of this one."""
        create_tables(self.session)
        self.adopted = True
        return _ConversionStore(self._location, self.session)


@contextmanager
def converting(location: str, timeout: float = 30) -> Iterator[Conversion]:
    """Become a file's only writer. The block commits if it adopted the file and did not raise."""
    store = FileStore(location, read_only=False, durability="full", timeout=timeout)
    with closing(store), closing(store.begin_write(timeout)) as session:
        conversion = Conversion(location, session)
        yield conversion
        if conversion.adopted:
            session.commit(())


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
