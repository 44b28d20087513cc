"""Finding the squares under a folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from journal import JournalError
from projections import square as facts
from square.errors import SquareError
from square.reading.opening import attach_square, open_journal
from square.results import Result

MAX_ENTRIES = 10_000
_SUFFIXES = (".square", ".journal")
_SKIPPED = frozenset({".git", "node_modules", "dist"})


class SquareSummary(Result, frozen=True):
    """One row of `square list`. Its path is relative to the folder that was searched."""

    path: str
    modified_at: int
    participants: list[str]
    say_count: int
    context: list[str]


class Listing(Result, frozen=True):
    """A page of squares, by path."""

    squares: list[SquareSummary]
    has_more: bool
    stopped_early: bool
    """Whether the search gave up after `MAX_ENTRIES` files and folders."""


def list_squares(folder: Path, *, depth: int, limit: int, after: str = "") -> Listing:
    """Return the squares at most `depth` folders deep. Links and unreadable files are left out."""
    entries = list(islice(_walk(folder, depth), MAX_ENTRIES + 1))
    paths = sorted(
        os.path.relpath(entry.path, folder)
        for entry in entries[:MAX_ENTRIES]
        if entry.name.endswith(_SUFFIXES) and entry.is_file(follow_symlinks=False)
    )
    found = list(islice(filter(None, (_describe(folder, path) for path in paths if path > after)), limit + 1))
    return Listing(found[:limit], len(found) > limit, len(entries) > MAX_ENTRIES)


def _walk(folder: Path, depth: int) -> Iterator[os.DirEntry[str]]:
    """Yield entries level by level, so that a search that is cut short has seen the nearest."""
    level = [os.fspath(folder)]
    for _ in range(depth + 1):
        folders, level = level, []
        for path in sorted(folders):
            with suppress(OSError), os.scandir(path) as entries:
                for entry in entries:
                    yield entry
                    if entry.name not in _SKIPPED and entry.is_dir(follow_symlinks=False):
                        level.append(entry.path)


def _describe(folder: Path, path: str) -> SquareSummary | None:
    with suppress(SquareError, JournalError, OSError):
        # Recent commits may still be in the write-ahead log. Look before opening makes an empty one.
        files = [file for file in (folder / path, folder / f"{path}-wal") if file.exists()]
        modified_at = max((file.stat().st_mtime_ns // 1_000_000 for file in files), default=0)
        with open_journal(folder / path, "read") as journal, attach_square(journal).read() as tx:
            lines = [line for line in facts.context(tx).preamble if line.strip()]
            say_count = facts.header(tx).say_count
            return SquareSummary(path, modified_at, facts.standing_names(tx), say_count, lines[:2])
    return None
