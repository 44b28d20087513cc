"""An archive: a journal that holds some whole streams of another, at the positions that they had there."""

from collections.abc import Iterable

from journal.core.envelope import Envelope
from journal.core.log import INSERT_EVENT, read_stream_page
from journal.core.transaction import Transaction
from journal.errors import Damaged
from journal.journal import Journal
from journal.maintenance.copying import record_gaps_as_pruned


def copy_streams(source: Transaction, streams: Iterable[str], archive: Journal) -> None:
    """Add streams, in any order, to a new journal with no projections. Call `seal` to finish it."""
    with archive.write() as tx:
        for stream in streams:
            version, more = 0, True
            while more:
                page, more = read_stream_page(source.session, stream, version)
                for envelope in map(Envelope._make, page):
                    version += 1
                    if not envelope.intact or envelope.version != version:
                        raise Damaged(
                            f"version {version} of stream {stream!r} is changed or missing: "
                            "run `journal doctor`"
                        )
                tx.session.execute_many(INSERT_EVENT, page)


def seal(archive: Journal, last: int) -> None:
    """End an archive's log at a position, and record every event that it did not take as pruned."""
    with archive.write() as tx:
        tx.session.execute("UPDATE journal_head SET position = ?", (last,))
    with archive.write() as tx:
        record_gaps_as_pruned(tx, already=())
