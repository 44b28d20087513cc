"""Telling a journal's files from others, whatever they are named, for code that must leave them alone."""

import os
import stat
from pathlib import Path

from journal.sqlite import layout
from journal.sqlite.open_files import is_open_here

_SMALLEST_PAGE = 512


def may_belong_to_journal(name: str, status: os.stat_result) -> bool:
    """Rule out most files at no cost, for one who lists many."""
    return name.endswith(layout.SIDE_FILES) or _could_be_database(status)


def lies_in_journal(path: Path) -> bool:
    """Like `belongs_to_journal`, and also for what is in a journal's folder of locks."""
    return belongs_to_journal(path) or (
        path.parent.name.endswith("-locks") and belongs_to_journal(path.parent)
    )


def belongs_to_journal(path: Path) -> bool:
    """Return whether a path is a journal or a square, or the place of one of its side files."""
    owners = (
        path.with_name(path.name.removesuffix(side)) for side in layout.SIDE_FILES if _has_side(path, side)
    )
    return is_journal(path) or any(map(is_journal, owners))


def is_journal(path: Path) -> bool:
    """Return whether a path is the main file of a journal, or of a square in the older format."""
    try:
        status = path.lstat()
        if not _could_be_database(status):
            return False
        # Where locks belong to the process, even opening the file would drop them.
        if is_open_here(status.st_dev, status.st_ino):
            return True
        if not status.st_size:
            return os.path.isdir(f"{path}-locks")  # noqa: PTH112 (another process is making it)
        with path.open("rb", buffering=0) as file:
            header = layout.Header.parse(file.read(layout.HEADER_BYTES))
    except OSError:
        return False
    return header.application_id in (layout.APPLICATION_ID, layout.LEGACY_SQUARE_ID)


def _could_be_database(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size % _SMALLEST_PAGE == 0


def _has_side(path: Path, side: str) -> bool:
    return path.name.endswith(side) and path.name.removesuffix(side) not in ("", ".")
