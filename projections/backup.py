"""A checked copy of one snapshot, tables and all, made while writers go on.

It copies rows, not pages. So it works from any store, holds no free space and no leases, and keeps
the projections whose code is not at hand.
"""

from collections.abc import Iterable
from contextlib import closing

from journal import Journal, Location
from journal.common.locations import is_url
from journal.core import catalog
from journal.core.catalog import Entry
from journal.core.statements import split_schema
from journal.core.store import Session
from journal.core.tables import Projector
from journal.errors import BadStatement, Damaged
from journal.maintenance.checking import intact_events
from journal.maintenance.copying import new_journal, restore_all
from journal.maintenance.progress import Progress, silently, tracked
from projections.replay import rebuild
from projections.verify import Report, verify

_FIX = "so no backup was made: run `journal rebuild` first"


def backup(
    journal: Journal,
    target: Location,
    *,
    projections: Iterable[Projector] = (),
    progress: Progress = silently,
) -> Report:
    """Write a new journal file, which appears only once the doctor has found it clean."""
    with new_journal(target) as copy:
        with journal.read() as reading, copy.write() as writing:
            envelopes = intact_events(reading.session, reading.position)
            restore_all(writing, tracked(envelopes, "copying", reading.position, progress))
            for name, entry in reading.catalog().items():
                try:
                    _copy_tables(entry, reading.session, writing.session)
                except BadStatement as error:
                    raise Damaged(f"projection {name!r} cannot be copied ({error}), {_FIX}") from None
                catalog.write_entry(writing.session, name, entry)
        given = {projection.name: projection for projection in (*journal.projections, *projections)}
        report = verify(copy, projections=given.values(), progress=progress)
        if not report.clean and is_url(journal.location) != is_url(target):
            # The same SQL may give other rows on the other kind of store, so the original is the judge.
            original = verify(journal, projections=given.values(), progress=progress)
            if original.clean and original.checked == report.checked:
                rebuild(copy, projections=[given[name] for name in report.checked], progress=progress)
                report = verify(copy, projections=given.values(), progress=progress)
        if not report.clean:
            raise Damaged(f"{report.problems[0]}, {_FIX}")
    return report


def _copy_tables(entry: Entry, source: Session, target: Session) -> None:
    statements, tables = split_schema(entry.definition.schema)
    for statement in statements:
        target.create(statement)
    for table in tables:
        marks = ", ".join("?" * len(target.columns(table)[0]))
        with closing(source.scan(f"SELECT * FROM {table}")) as rows:
            target.execute_many(f"INSERT INTO {table} VALUES ({marks})", rows)
