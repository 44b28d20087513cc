"""The page that lists the log's events, newest first, with the doctor's report.

The log is read forwards, and has no index by type. So a page reads windows that step back and
widen, and stops after `MOST_SEARCHED` events, however few of them matched.
"""

from collections.abc import Iterable
from functools import partial
from itertools import islice

import msgspec
from starlette.responses import Response

from journal import JournalError, Record, Transaction, UnknownEvent
from journal_tools.sentences import EventDescriber
from journal_tools.ui.visits import BadRequest, Done, Page, Visit

PAGE_SIZE = 50
MOST_SEARCHED = 2_000_000
"""How many events one page searches."""
MOST_AUTO_CHECKED = 20_000
"""The doctor checks a journal of up to so many events when the page is first opened."""

_WIDEST_WINDOW = 4096


def index(visit: Visit) -> Page:
    """List the events that pass the filters. The doctor's report is shown even if the log is damaged."""
    console, before = visit.console, visit.number("before")
    stream, prefix, type = (visit.text(name).strip() for name in ("stream", "prefix", "type"))
    search = partial(
        newest, stream=stream, prefix=prefix, type=type, before=before, limit=PAGE_SIZE, reach=MOST_SEARCHED
    )
    with console.journal.read() as tx:
        position = tx.position
    result, fault = None, ""
    try:
        result = visit.read(("log", stream, prefix, type, before), search, stamp=position)
    except JournalError as error:
        fault = str(error)
    records, older = result or ([], None)
    if console.doctor.latest is None and position <= MOST_AUTO_CHECKED:
        console.doctor.start()
    check = console.doctor.latest
    context = {
        "events": _with_sentences(records, visit),
        "older": older,
        "is_full": len(records) == PAGE_SIZE,
        "fault": fault,
        "position": position,
        "check": check,
        "is_searching": result is None,
    }
    visit.is_current &= not (check and check.stage)
    return Page("journal.html", context)


def raw_event(visit: Visit) -> Response:
    """Give one event's data as it is stored, however long."""
    position = visit.number("position") or 0
    with visit.console.journal.read() as tx:
        for envelope in tx.envelopes(after=position - 1, through=position):
            return Response(envelope.data, media_type="application/json")
    raise BadRequest(f"there is no event at position {position}", 404)


def start_check(visit: Visit) -> Done:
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


def _with_sentences(records: list[Record], visit: Visit) -> list[tuple[Record, object, str | None]]:
    """Return each event with its data and, if it belongs to a flow or a square, a sentence."""
    describer, described = EventDescriber(visit.zone), []
    for record in reversed(records):  # A step's name is learnt from its start.
        event = record.event
        data = (
            event.data if isinstance(event, UnknownEvent) else msgspec.json.decode(msgspec.json.encode(event))
        )
        described.append((record, data, describer.describe(record.stream, record.type, data)))
    return described[::-1]
