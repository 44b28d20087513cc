"""Opening a file: tell what it is before changing anything, then make it a journal if it is new."""

import os
import re
import stat
from contextlib import closing, suppress
from pathlib import Path

from journal.common.gitignore import exclude, literal
from journal.common.journal_files import APPLICATION_ID, SIDE_FILES
from journal.core.store import FORMAT, SCHEMA, Session, Store, check_format
from journal.errors import Damaged, Foreign, LockTimeout, Missing, ReadOnly, Unavailable
from journal.stores.sqlite.file import FileStore
from journal.stores.sqlite.memory import MemoryStore
from journal.stores.sqlite.open_files import is_writable


def open_sqlite(
    location: str,
    *,
    mode: str = "create",
    durability: str = "full",
    timeout: float = 30,
    vfs: str | None = None,
) -> Store:
    """Open the store at a path, or in memory. See `Journal` and `open_store` for the options."""
    if location == ":memory:":
        memory = MemoryStore()
        with closing(memory.begin_write(timeout)) as session:
            create_tables(session)
            session.commit(())
        return memory

    _check_path(location, mode)
    if mode == "salvage":
        return _open_for_salvage(location, timeout, vfs)
    probe = FileStore(location, read_only=True, durability=durability, timeout=timeout, vfs=vfs)
    with closing(probe), closing(probe.begin_read()) as session:
        is_new = _is_new(session, location)
        in_wal = session.execute("PRAGMA journal_mode") == [("wal",)]
    if is_new and mode != "create":
        raise Foreign(f"{location} is empty, not a journal: check the path")

    store = FileStore(location, read_only=mode == "read", durability=durability, timeout=timeout, vfs=vfs)
    try:
        if is_new:
            with closing(store.begin_write(timeout)) as session:
                if _is_new(session, location):
                    create_tables(session)
                    session.commit(())
        if mode != "read":
            if not in_wal:
                _try_wal(store, timeout)
            path = Path(location).resolve()
            name = f"*{literal(path.suffix)}" if path.suffix else literal(path.name)
            exclude(path.parent, [name + side for side in SIDE_FILES])
    except BaseException:
        store.close()
        raise
    return store


def create_tables(session: Session) -> None:
    """Make a SQLite database a journal, in the transaction given."""
    for statement in SCHEMA:
        # Only a key spelled INTEGER is the table's own b-tree key. It holds 64 bits.
        session.execute(statement.format(position_type="INTEGER"))
    session.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    session.execute(f"PRAGMA user_version = {FORMAT}")


def _open_for_salvage(location: str, timeout: float, vfs: str | None) -> Store:
    store = FileStore(location, read_only=True, durability="full", timeout=timeout, vfs=vfs, lenient=True)
    try:
        with closing(store.begin_read()) as session, suppress(Damaged):
            if _is_new(session, location):
                raise Foreign(f"{location} is empty, not a journal: check the path")
    except BaseException:
        store.close()
        raise
    return store


def _check_path(location: str, mode: str) -> None:
    path = Path(location)
    try:
        if mode == "create" and not path.exists():
            with suppress(FileExistsError):
                path.resolve().touch(0o600, exist_ok=False)
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if location.startswith("~"):
            raise Missing(
                f"{location} was not found, since only a shell expands ~: give the full path"
            ) from None
        if mode == "create":
            raise Missing(f"the folder {path.parent} does not exist: make it first") from None
        raise Missing(f"{location} does not exist: check the path") from None
    except (OSError, ValueError) as error:
        raise Unavailable(f"{location} cannot be opened: {getattr(error, 'strerror', error)}") from None
    if not stat.S_ISREG(status.st_mode):
        raise Foreign(f"{location or '.'} is not a file: give the path of a journal")
    if mode != "salvage":
        _refuse_second_name(location, status.st_nlink)
    if mode in ("create", "write") and not is_writable(path.resolve()):
        raise ReadOnly.by_permissions(location)


def _refuse_second_name(location: str, links: int) -> None:
    """Refuse a hard link, or a file that is mounted alone.

    Each name would have a write-ahead log of its own.
    """
    if links > 1:
        raise Unavailable(
            f"{location} has another hard link, and commits made under one name would be lost under the "
            "other: remove the other link, or work on a copy"
        )
    if _is_mount_point(Path(location).resolve()):
        raise Unavailable(
            f"{location} is mounted by itself, apart from the -wal file that holds its latest commits: "
            "mount its folder instead"
        )


def _is_mount_point(path: Path) -> bool:
    # `Path.is_mount` compares devices, and so misses a bind mount within one file system.
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), os.fsencode(path))
    with suppress(OSError):  # Only Linux has this list.
        return any(
            line.split(b" ")[4] == escaped for line in Path("/proc/self/mountinfo").read_bytes().splitlines()
        )
    return False


def _is_new(session: Session, location: str) -> bool:
    """Return whether the database is empty, and refuse it unless it is that or a journal we can read."""
    [(tables,)] = session.execute("SELECT count(*) FROM sqlite_schema")
    [(application_id,)] = session.execute("PRAGMA application_id")
    [(stored_format,)] = session.execute("PRAGMA user_version")
    [(page_size,)] = session.execute("PRAGMA page_size")
    ends_mid_page = Path(location).stat().st_size % page_size != 0
    if application_id == stored_format == tables == 0 and not ends_mid_page:
        return True
    if application_id != APPLICATION_ID:
        raise Foreign(
            f"{location} is another program's file, not a journal: check the path",
            application_id=application_id,
        )
    check_format(stored_format, location)
    if ends_mid_page and not _has_log(location):
        raise Damaged(f"{location} is truncated: restore a backup, or run `journal salvage`")
    return False


def _has_log(location: str) -> bool:
    """Whether a write-ahead log may hold the page that an interrupted checkpoint left unfinished."""
    log = Path(f"{Path(location).resolve()}-wal")
    return log.exists() and log.stat().st_size > 0


def _try_wal(store: FileStore, timeout: float) -> None:
    """Switch to WAL, which needs the file to itself. Without it the journal is slower, and as safe."""
    with suppress(LockTimeout):
        store.begin_write(min(timeout, 5), statement="PRAGMA journal_mode = WAL").close()
