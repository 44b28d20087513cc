"""Following a square's new activities. A stream marks nothing as seen, and waits outside transactions."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import TypeAlias

from journal import Journal, Transaction
from journal.errors import Closed
from projections import square as facts
from projections.square.model import Act, ActivityFilter, DirectedFilter, Reach
from square.errors import invalid
from square.limits import MAX_PAGE, check_count
from square.rules import roster, topics
from square.rules.names import parse_id

Item: TypeAlias = tuple[Act, Reach | None]
"""An activity, and how it reached the recipient if there is one."""


class ActivityStream:
    """Yields activities after an id, or from `last` back. With a recipient, only says that reach them."""

    def __init__(self, journal: Journal, *, recipient: str | None, last: int, after: str | None) -> None:
        check_count(last, "last", least=0, most=MAX_PAGE)
        if last and after is not None:
            raise invalid("last and after both say where to start: give one of them")
        self._journal = journal
        self._recipient = recipient
        with journal.read() as tx:
            if recipient is not None:
                roster.look_up(tx, recipient)
            header = facts.header(tx)
            self._built = header.built
            self._cursor = -1 if after is None else parse_id(after)
            if after is None:
                tail = self._next(tx, newest=True, limit=last)
                self._cursor = tail[0][0] - 1 if tail else header.last_index
        self._topics = [topics.ACTIVITY] if recipient is None else [topics.inbox(recipient), topics.EVERYONE]

    def __iter__(self) -> Iterator[Item]:
        with suppress(Closed), self._journal.watch(*self._topics) as watch:
            while True:
                items = self._read()
                yield from items
                watch.sleep(timeout=0 if items else None)

    async def __aiter__(self) -> AsyncIterator[Item]:
        with suppress(Closed), self._journal.watch(*self._topics) as watch:
            while True:
                items = self._read()
                for item in items:
                    yield item
                await watch.asleep(timeout=0 if items else None)

    def _read(self) -> list[Item]:
        with self._journal.read() as tx:
            if (built := facts.header(tx).built) != self._built:
                self._built, self._cursor = built, -1  # After a reset, indexes start again.
            routes = dict(self._next(tx, newest=False, limit=MAX_PAGE))
            self._cursor = max(routes, default=self._cursor)
            return [(act, routes[act.index]) for act in facts.activities(tx, routes)]

    def _next(self, tx: Transaction, *, newest: bool, limit: int) -> list[tuple[int, Reach | None]]:
        if self._recipient is None:
            heads = facts.activity_heads(tx, ActivityFilter(self._cursor), newest=newest, limit=limit)
            return [(head.index, None) for head in heads.items]
        says = facts.directed(tx, self._recipient, DirectedFilter(self._cursor), newest=newest, limit=limit)
        return [(say.index, say.route) for say in says.items]
