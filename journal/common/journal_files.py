"""Telling a journal's files from others, whatever they are named, for code that must leave them alone."""

import os
import stat
import struct
from pathlib import Path
from typing import NamedTuple, Self

APPLICATION_ID = int.from_bytes(b"FSQJ")
LEGACY_SQUARE_ID = int.from_bytes(b"SQRE")

SIDE_FILES = ("-wal", "-shm", "-journal", "-locks")
"""What follows a journal's name in the names of the files and the folder that belong to it."""

HEADER_BYTES = 100

open_here: dict[object, tuple[int, int]] = {}
"""The device and inode of each database that this process has open, by whatever has it open."""

_HEADER = struct.Struct(">16sHB9xI36xI28x")
_SMALLEST_PAGE = 512


class Header(NamedTuple):
    """The start of a database file. A file of any other kind gives zeros."""

    page_size: int = 0
    pages: int = 0
    application_id: int = 0
    is_wal: bool = False

    @classmethod
    def parse(cls, start: bytes) -> Self:
        magic, page_size, version, pages, application_id = _HEADER.unpack_from(start.ljust(HEADER_BYTES))
        if magic != b"SQLite format 3\0":
            return cls()
        return cls(page_bytes(page_size), pages, application_id, version == 2)

    @property
    def length(self) -> int:
        """The bytes that the database takes. SQLite ignores any more that the file has."""
        return self.pages * self.page_size


def page_bytes(stored: int) -> int:
    """Return a page's size in bytes, given the 16 bits in which SQLite stores it."""
    return 65536 if stored == 1 else stored


def may_belong_to_journal(name: str, status: os.stat_result) -> bool:
    """Return false for most files without opening them, for a caller that lists many."""
    return name.endswith(SIDE_FILES) or _could_be_database(status)


def lies_in_journal(path: Path) -> bool:
    """Like `belongs_to_journal`, and also for what is in a journal's folder of locks."""
    return belongs_to_journal(path) or (
        path.parent.name.endswith("-locks") and belongs_to_journal(path.parent)
    )


def belongs_to_journal(path: Path) -> bool:
    """Return whether a path is a journal or a square, or the place of one of its side files."""
    owners = (path.with_name(path.name.removesuffix(side)) for side in SIDE_FILES if _has_side(path, side))
    return is_journal(path) or any(map(is_journal, owners))


def is_journal(path: Path) -> bool:
    """Return whether a path is the main file of a journal, or of a square in the older format."""
    try:
        status = path.lstat()
        if not _could_be_database(status):
            return False
        # Where locks belong to the process, even opening the file would drop them.
        if (status.st_dev, status.st_ino) in open_here.copy().values():
            return True
        if not status.st_size:
            return os.path.isdir(f"{path}-locks")  # noqa: PTH112 (another process is making it)
        with path.open("rb", buffering=0) as file:
            header = Header.parse(file.read(HEADER_BYTES))
    except OSError:
        return False
    return header.application_id in (APPLICATION_ID, LEGACY_SQUARE_ID)


def _could_be_database(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size % _SMALLEST_PAGE == 0


def _has_side(path: Path, side: str) -> bool:
    return path.name.endswith(side) and path.name.removesuffix(side) not in ("", ".")
