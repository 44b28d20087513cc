"""Saving what can be trusted of a damaged journal: every whole commit before the first bad event."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from journal.common.locations import Location, is_url, shown
from journal.core.envelope import MAX_INTEGER, Envelope
from journal.core.log import EventQuery, read_envelopes
from journal.core.store import Row, Session
from journal.errors import BadStatement, Damaged, Foreign
from journal.journal import Journal, open_store
from journal.maintenance.checking import Problem, intact_events, scan_log
from journal.maintenance.copying import Copied, restore_start
from journal.maintenance.progress import Progress, silently, tracked

_EVERY_GAP = [(1, MAX_INTEGER)]
_PAGE_BYTES = 4096
_PAGE_COUNT = slice(28, 32)
"""Where SQLite's header gives the file's length. Zeros mean that the file itself says."""


class Salvaged(msgspec.Struct, frozen=True):
    """What was saved, and what was not."""

    copied: Copied
    cause: Problem | None
    """The first bad event, or nothing if the whole log was saved."""
    head: int | None
    """The last position of the damaged journal, if it still says."""
    left_behind: dict[str, int]
    """By type, the intact events that came too late to be saved."""


def salvage(
    damaged: Location, target: Journal, *, trust_gaps: bool = False, progress: Progress = silently
) -> Salvaged:
    """Copy the intact start of a log into an empty journal. The damaged one is only read.

    `trust_gaps` takes every missing position for a pruned one: the way out when the damage has hit
    the record of a prune.
    """
    pruned = _EVERY_GAP if trust_gaps else None
    with _reading(damaged) as session:
        heads = _if_readable(session, "SELECT position FROM journal_head")
        head = next((position for (position,) in heads if isinstance(position, int)), None)
        findings = scan_log(session, MAX_INTEGER if head is None else head, pruned=pruned)
        last, cause = _intact_end(session, tracked(findings, "checking the log", head or 0, progress))
        if cause is not None and cause.through == MAX_INTEGER:
            cause = Problem("the journal no longer says where its log ends", cause.position)

        names = [name for (name,) in _if_readable(session, "SELECT name FROM journal_projections")]
        kept = intact_events(session, last, through=last, pruned=pruned)
        with target.write() as tx:
            copied = restore_start(tx, tracked(kept, "copying", last, progress), names)
        return Salvaged(copied, cause, head, _count_intact(session, after=last))


@contextmanager
def _reading(damaged: Location) -> Iterator[Session]:
    """Read a damaged journal. If it no longer says where its tables are, read a copy that does."""
    with ExitStack() as stack:

        def begin(location: Location) -> Session:
            store = stack.enter_context(closing(open_store(location, mode="salvage")))
            session = stack.enter_context(closing(store.begin_read()))
            session.execute("SELECT position FROM events LIMIT 0")
            return session

        try:
            session = begin(damaged)
        except (BadStatement, Damaged, Foreign) as error:
            # A file that names another program has not lost its first page, and is none of ours.
            if is_url(damaged) or not Path(damaged).is_file() or getattr(error, "application_id", None):
                raise
            stack.close()
            session = begin(stack.enter_context(_with_a_new_first_page(damaged)))
            if not isinstance(next(scan_log(session, MAX_INTEGER, pruned=_EVERY_GAP), None), Envelope):
                if isinstance(error, Foreign):
                    raise
                raise Damaged(f"no event of {shown(damaged)} can be saved: restore a backup") from None
        yield session


@contextmanager
def _with_a_new_first_page(damaged: Location) -> Iterator[Path]:
    """Give a copy of a damaged file that has an empty journal's first page, which lists the tables.

    Every journal's own tables begin on the same pages, except in a migrated file, where no checksum will fit.
    """
    import shutil  # Both are slow to import.
    import tempfile

    with tempfile.TemporaryDirectory(prefix="journal-salvage-") as folder:
        copy = Path(folder, "copy")
        Journal(copy).close()
        first_page = bytearray(copy.read_bytes()[:_PAGE_BYTES])
        first_page[_PAGE_COUNT] = bytes(4)
        shutil.copyfile(damaged, copy)
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{Path(damaged).resolve()}-wal", f"{copy}-wal")
        with copy.open("r+b") as file:
            file.write(first_page)
        yield copy


def _intact_end(session: Session, findings: Iterable[Envelope | Problem]) -> tuple[int, Problem | None]:
    """Return the end of the last commit that is known to be whole, and the problem that follows it."""
    end_of_previous_commit = 0
    last: Envelope | None = None
    for found in findings:
        if isinstance(found, Problem):
            is_whole = last is not None and _ends_its_commit(session, last, found.position)
            return last.position if last and is_whole else end_of_previous_commit, found
        if last is not None and found.transaction != last.transaction:
            end_of_previous_commit = last.position
        last = found
    return last.position if last else 0, None


def _ends_its_commit(session: Session, last: Envelope, bad: int) -> bool:
    """Whether the next row, intact or not, shows that another commit began no later than the damage."""
    with suppress(Damaged):
        for following in read_envelopes(session, EventQuery(last.position)):
            if following._replace(transaction=last.transaction).intact:
                return False  # The same commit, even if that is the very field that was changed.
            return isinstance(following.transaction, int) and last.position < following.transaction <= bad
    return False


def _count_intact(session: Session, *, after: int) -> dict[str, int]:
    intact = (found for found in scan_log(session, MAX_INTEGER, pruned=()) if isinstance(found, Envelope))
    return dict(Counter(event.type for event in intact if event.position > after))


def _if_readable(session: Session, sql: str) -> list[Row]:
    try:
        return session.execute(sql)
    except (Damaged, BadStatement):
        return []
