"""What the handler of a page or an action is given, and what it returns."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from starlette.datastructures import QueryParams

from flowkit import Engine
from journal import Transaction
from journal.common.terminal import one_line
from journal.core.envelope import MAX_INTEGER
from journal_tools.ui.background_reads import WAIT_SECONDS
from journal_tools.ui.console import Console
from journal_tools.ui.times import zone_named
from square import Square

T = TypeVar("T")

MAX_NAME_CHARACTERS = 200
_FRESH_MS = 10_000


class BadRequest(Exception):
    """The address or the form cannot be acted on. The message is for whoever sent it."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


class Page(NamedTuple):
    """A template, and what to fill it with."""

    template: str
    context: Mapping[str, Any]
    status: int = 200


@dataclass(frozen=True)
class Done:
    """An action has succeeded: what to tell the person, where to take them, and which cookies to set."""

    notice: str
    address: str
    cookies: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Visit:
    """One HTTP request. `fields` holds its query or its form."""

    console: Console
    fields: QueryParams
    cookies: Mapping[str, str]
    shown: tuple[int, ...] = ()
    """For a page that is open and asks again, the numbers of what it shows and must go on showing."""
    is_current: bool = True
    """Whether all has been read. Otherwise the browser soon asks again."""
    _deadline: float = field(default_factory=lambda: time.monotonic() + WAIT_SECONDS)

    def read(self, subject: Hashable, read: Callable[[Transaction], T], *, stamp: object = None) -> T | None:
        """Return the result of a read that may be slow or, if the page cannot wait, the previous one.

        It is current while `stamp` stays the same. That is the `current_stamp`, unless one is given.
        """
        journal = self.console.journal

        def in_a_snapshot() -> T:
            with journal.read() as tx:
                return read(tx)

        return self.compute(subject, in_a_snapshot, stamp=self.current_stamp() if stamp is None else stamp)

    def current_stamp(self, lasting_ms: int = _FRESH_MS) -> tuple[int, int]:
        """Return a stamp that changes with each event, and with time, as deadlines pass without one."""
        with self.console.journal.read() as tx:
            return tx.position, tx.now // lasting_ms

    def compute(self, subject: Hashable, work: Callable[[], T], *, stamp: object) -> T | None:
        """Like `read`, for work that opens its own transactions."""
        result, is_current = self.console.background_reads.get(subject, work, stamp, self._deadline)
        self.is_current &= is_current
        return result

    @property
    def zone(self) -> ZoneInfo:
        """The reader's time zone."""
        return zone_named(self.cookies.get("zone", ""))

    def text(self, name: str) -> str:
        """Return a field as it was typed. Browsers send each line break as CRLF."""
        return self.fields.get(name, "").replace("\r\n", "\n")

    def number(self, name: str) -> int | None:
        """Return a field that holds a position or a count, if it was given."""
        text = self.text(name).strip()
        if text and not (text.isdecimal() and len(text) < 20 and int(text) < MAX_INTEGER):
            raise BadRequest(f"{name} must be a whole number from 0, not {one_line(text, 40)!r}", 400)
        return int(text) if text else None

    def signature(self, *, is_required: bool = True) -> str:
        """Return the name that goes on record with what this person does."""
        name = " ".join(self.text("by").split())
        if (is_required and not name) or len(name) > MAX_NAME_CHARACTERS or "\0" in name:
            raise BadRequest(
                f"give your name, in at most {MAX_NAME_CHARACTERS} characters: it goes on record"
            )
        return name

    @property
    def engine(self) -> Engine:
        """The console's engine, for a page that needs one."""
        if engine := self.console.engine():
            return engine
        raise BadRequest("this journal holds no runs", 404)

    @property
    def square(self) -> Square:
        """The journal's square, for a page that needs one."""
        if square := self.console.square():
            return square
        raise BadRequest("this journal holds no square", 404)


def link(page: str, /, **fields: object) -> str:
    """Return a page's address. All pages lie side by side, so it is relative and needs no token."""
    query = urlencode({name: value for name, value in fields.items() if value not in (None, "")}, True)
    return f"{page}?{query}" if query else page
