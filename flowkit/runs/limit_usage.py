"""How much of a concurrency or rate limit is in use: the slots in the log, and two kinds of lease.

A rate's recent starts are leases, since losing them only allows one early burst. The newest are in the
line's own lease, and the rest in numbered pages, so that a start costs the same under a rate of any size.
"""

from collections import Counter
from hashlib import sha256

import msgspec

from journal import Lease, Transaction, WriteTransaction
from projections.flows import slots
from projections.flows.slots import Line

KEPT_SLOTS = "kept_slot"
"""The kind of lease by which a thread keeps a slot after its step has ended. Its note names the line."""

_RATE_LEASES = "rate"
_STARTS_PER_PAGE = 64


class _Window(msgspec.Struct, array_like=True):
    starts: list[int] = []
    first_page: int = 0
    next_page: int = 0


def lease_name(line: Line) -> str:
    """Return a line's name in leases. Its key is hashed, since a lease outlives the runs that had it."""
    return f"{line.name}/{sha256(line.key.encode()).hexdigest()}" if line.key else line.name


def count_taken(tx: Transaction, line: Line) -> int:
    """Return how many of a line's slots are held, by steps, by runs, and by threads that outlive a step."""
    kept = Counter(() if line.is_rate else (lease.note for lease in tx.leases(KEPT_SLOTS).all()))
    return slots.count_held(tx, line) + kept[lease_name(line)]


def opens_at(tx: WriteTransaction, line: Line, capacity: int, period: int) -> int | None:
    """Return when a line has room for one more, or nothing if that takes a holder's leaving."""
    free = capacity - count_taken(tx, line)
    if free <= 0:
        return None
    if not line.is_rate:
        return tx.now
    window = _current_window(tx, line, period)
    starts, index = window.starts, len(window.starts) - free
    if index < 0:
        pages_back, index = divmod(index, _STARTS_PER_PAGE)
        number = window.next_page + pages_back
        starts = _read(tx, line, number).starts if number >= window.first_page else []
    return max(tx.now, starts[index] + period) if starts else tx.now


def recent_starts(tx: Transaction, line: Line, period: int) -> list[int]:
    window = _read(tx, line)
    pages = [_read(tx, line, number) for number in range(window.first_page, window.next_page)]
    return [start for page in (*pages, window) for start in page.starts if start > tx.now - period]


def count_start(tx: WriteTransaction, line: Line, period: int) -> None:
    """Count a start against a rate."""
    window, since = _current_window(tx, line, period), tx.now - period
    # With one of these gone, every page has run out too, so it no longer matters which start is found there.
    window.starts = [start for start in window.starts if start > since]
    # Keys come and go, so about one in 256 clears away the leases of those that have gone.
    if line.key and not window.starts and lease_name(line).endswith("00"):
        tx.leases(_RATE_LEASES).remove_expired()
    window.starts.append(tx.now)
    _store(tx, line, period, window)


def _current_window(tx: WriteTransaction, line: Line, period: int) -> _Window:
    window = _read(tx, line)
    if window.starts and window.starts[-1] > tx.now:  # The clock has gone back.
        window.starts = [min(start, tx.now) for start in recent_starts(tx, line, period)]
        for number in range(window.first_page, window.next_page):
            tx.leases(_RATE_LEASES).remove(_page_lease_name(line, number), "")
        window.first_page = window.next_page
        _store(tx, line, period, window)
    return window


def _store(tx: WriteTransaction, line: Line, period: int, window: _Window) -> None:
    leases = tx.leases(_RATE_LEASES)

    def put(number: int | None, page: _Window) -> None:
        note = msgspec.json.encode(page).decode()
        leases.put(Lease(_page_lease_name(line, number), "", leases.now, leases.now + period, note))

    while len(window.starts) > _STARTS_PER_PAGE:
        while window.first_page < window.next_page and _has_expired(tx, line, window.first_page, period):
            leases.remove(_page_lease_name(line, window.first_page), "")
            window.first_page += 1
        put(window.next_page, _Window(window.starts[:_STARTS_PER_PAGE]))
        window.starts, window.next_page = window.starts[_STARTS_PER_PAGE:], window.next_page + 1
    put(None, window)


def _has_expired(tx: Transaction, line: Line, page: int, period: int) -> bool:
    return all(start <= tx.now - period for start in _read(tx, line, page).starts)


def _read(tx: Transaction, line: Line, page: int | None = None) -> _Window:
    lease = tx.leases(_RATE_LEASES).get(_page_lease_name(line, page))
    return msgspec.json.decode(lease.note, type=_Window) if lease else _Window()


def _page_lease_name(line: Line, page: int | None) -> str:
    return lease_name(line) if page is None else f"{lease_name(line)}\t{page}"  # No name holds a tab.
