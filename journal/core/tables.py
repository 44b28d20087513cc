"""Applying events to a projection's tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from journal.core.envelope import Record
from journal.core.events import Event
from journal.core.statements import effect_of
from journal.core.store import Executor, Row
from journal.errors import BadStatement

_BATCH_EVENTS = 1000


class Projector(Protocol):
    """What the journal needs of a projection; `projections.Projection` provides it."""

    name: str
    version: int
    statements: tuple[str, ...]
    tables: tuple[str, ...]
    handlers: dict[type[Event], list[Callable[["Tables", Any], None]]]


class _Buffer(Protocol):
    def flush(self) -> None: ...


B = TypeVar("B", bound=_Buffer)


class Tables:
    """What a projection's handler gets: its own tables, and the record that it is applying."""

    __slots__ = ("_buffers", "_executor", "_projector", "record")

    record: Record

    def __init__(self, projector: Projector, executor: Executor, buffers: dict[object, Any]) -> None:
        self._projector = projector
        self._executor = executor
        self._buffers = buffers

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run one statement, with `?` for each parameter, and return its rows."""
        self._refuse_other_tables(sql)
        return self._executor.execute(sql, parameters)

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Run one statement for each row of parameters, and ignore what it returns."""
        self._refuse_other_tables(sql)
        if listed := list(rows):
            self._executor.execute_many(sql, listed)

    def buffer(self, make: "Callable[[Tables], B]") -> B:
        """Return the one `make(tx)` of this batch of events. Its `flush()` is called when the batch ends.

        A batch is up to 1,000 events of one `append`, or of a rebuild. So a handler that keeps its busiest
        rows in a buffer writes each of them once for the batch, and not once for each event.
        """
        kept: B | None = self._buffers.get(make)
        if kept is None:
            kept = self._buffers[make] = make(self)
        return kept

    def _refuse_other_tables(self, sql: str) -> None:
        for table in effect_of(sql).writes:
            if table not in self._projector.tables:
                raise BadStatement(
                    f"projection {self._projector.name!r} may write only its own tables, not {table}"
                )


def apply_records(executor: Executor, projector: Projector, records: Iterable[Record]) -> None:
    """Run a projection's handlers on records. An error gets a note that says where it arose."""
    buffers: dict[object, _Buffer] = {}
    tables, handlers = Tables(projector, executor, buffers), projector.handlers
    for count, record in enumerate(records, 1):
        tables.record, event = record, record.event
        try:
            for handler in handlers[type(event)]:
                handler(tables, event)
        except BaseException as error:
            error.add_note(f"projection {projector.name!r}, {record.type} at position {record.position}")
            raise
        if count % _BATCH_EVENTS == 0:
            _flush(buffers, projector, record.position)
    if buffers:
        _flush(buffers, projector, tables.record.position)


def _flush(buffers: dict[object, _Buffer], projector: Projector, position: int) -> None:
    try:
        while buffers:  # Flushing one buffer may make another.
            buffers.pop(next(iter(buffers))).flush()
    except BaseException as error:
        error.add_note(f"projection {projector.name!r}, the events up to position {position}")
        raise
