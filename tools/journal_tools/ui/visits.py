"""What the handler of a page or an action is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from flowkit import Engine
from journal.common.terminal import one_line
from journal.core.envelope import MAX_INTEGER
from journal_tools.ui.console import Console
from square import Square

MAX_NAME_CHARACTERS = 200


class BadRequest(Exception):
    """The address or the form cannot be acted on. The message is for whoever sent it."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


class Page(NamedTuple):
    """A template, and what to fill it with. A browser soon asks again for one that is not current."""

    template: str
    context: Mapping[str, Any]
    is_current: bool = True


@dataclass(frozen=True)
class Done:
    """An action has succeeded: what to tell the person, where to take them, and what to remember of them."""

    notice: str
    address: str
    remember: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Visit:
    """One HTTP request. `fields` holds its query or its form, and `remembered` its cookies."""

    console: Console
    fields: QueryParams
    remembered: Mapping[str, str]

    def text(self, name: str) -> str:
        """Return a field as it was typed. Browsers send each line break as CRLF."""
        return self.fields.get(name, "").replace("\r\n", "\n")

    def number(self, name: str) -> int | None:
        """Return a field that holds a position or a count, if it was given."""
        text = self.text(name).strip()
        if text and not (text.isdecimal() and len(text) < 20 and int(text) < MAX_INTEGER):
            raise BadRequest(f"{name} must be a whole number from 0, not {one_line(text, 40)!r}", 400)
        return int(text) if text else None

    def signature(self) -> str:
        """Return the name that goes on record with what this person does."""
        name = " ".join(self.text("by").split())
        if not name or len(name) > MAX_NAME_CHARACTERS or "\0" in name:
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
    query = urlencode({name: value for name, value in fields.items() if value not in (None, "")})
    return f"{page}?{query}" if query else page
