"""The log, newest first, and the doctor's verdict on it.

The log is read forwards, and has no index by type. So a page reads windows that step back and
widen, and stops after a stated reach, however few events it has found.
"""

from collections.abc import Iterable
from functools import partial
from itertools import islice

import msgspec
from starlette.responses import Response

from journal import JournalError, Record, Transaction, UnknownEvent
from journal_tools.timeline import Timeline
from journal_tools.ui.visits import Done, Mistake, Page, Visit

PAGE_SIZE = 50
REACH = 2_000_000
"""How many events one page searches."""
CHECKED_UNASKED = 20_000
"""The doctor checks a journal of up to so many events when the page is first opened."""

_WIDEST_WINDOW = 4096


def index(visit: Visit) -> Page:
    """List the events that pass the filters. A damaged log still gets its doctor."""
    console, before = visit.console, visit.number("before")
    stream, prefix, type = (visit.text(name).strip() for name in ("stream", "prefix", "type"))
    search = partial(
        newest, stream=stream, prefix=prefix, type=type, before=before, limit=PAGE_SIZE, reach=REACH
    )
    with console.journal.read() as tx:
        position = tx.position
    reading, is_current, fault = None, True, ""
    try:
        reading, is_current = console.readings.get(
            ("log", stream, prefix, type, before), search, stamp=position
        )
    except JournalError as error:
        fault = str(error)
    records, older = reading or ([], None)
    if console.doctor.latest is None and position <= CHECKED_UNASKED:
        console.doctor.start()
    checkup = console.doctor.latest
    context = {
        "events": _told(records),
        "older": older,
        "is_full": len(records) == PAGE_SIZE,
        "fault": fault,
        "position": position,
        "checkup": checkup,
        "is_searching": reading is None,
    }
    return Page("journal.html", context, is_current and not (checkup and checkup.stage))


def whole(visit: Visit) -> Response:
    """Give one event's data as it is stored, however long."""
    position = visit.number("position") or 0
    with visit.console.journal.read() as tx:
        for envelope in tx.envelopes(after=position - 1, through=position):
            return Response(envelope.data, media_type="application/json")
    raise Mistake(f"there is no event at position {position}", 404)


def check(visit: Visit) -> Done:
    """Have the doctor check the journal, which it only reads."""
    visit.console.doctor.start()
    return Done("The doctor has begun.", "journal")


def newest(
    tx: Transaction,
    *,
    stream: str = "",
    prefix: str = "",
    type: str = "",
    before: int | None = None,
    limit: int,
    reach: int,
) -> tuple[list[Record], int | None]:
    """Return the last events that match, newest first, and the `before` that goes on from there.

    `before` is a position or, within one `stream`, a version.
    """

    def window(low: int, high: int) -> Iterable[Record]:
        if not stream:
            return tx.events(after=low, through=high, stream_prefix=prefix, types=[type] if type else None)
        records = islice(tx.stream(stream, low), high - low)
        return (each for each in records if type in ("", each.type) and stream.startswith(prefix))

    high = tx.version(stream) if stream else tx.position
    high = high if before is None else min(high, before - 1)
    floor = max(high - reach, 0)
    found: list[Record] = []
    width = limit + 1
    while high > floor and len(found) <= limit:
        low = max(high - width, floor)
        found += reversed(list(window(low, high)))
        high, width = low, min(width * 4, _WIDEST_WINDOW)
    if len(found) > limit:
        return found[:limit], found[limit - 1].version if stream else found[limit - 1].position
    return found, floor + 1 if floor else None


def _told(records: list[Record]) -> list[tuple[Record, object, str | None]]:
    """Return each event with its data and, if it is one of ours, a sentence."""
    timeline, told = Timeline(), []
    for record in reversed(records):  # A step's name is learnt from its start.
        event = record.event
        data = (
            event.data if isinstance(event, UnknownEvent) else msgspec.json.decode(msgspec.json.encode(event))
        )
        told.append((record, data, timeline.tell(record.stream, record.type, data)))
    return told[::-1]
