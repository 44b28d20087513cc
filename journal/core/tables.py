"""Applying events to a projection, and what its handlers get."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from journal.core.catalog import Projector
from journal.core.envelope import Record
from journal.core.statements import effect_of
from journal.core.store import Row
from journal.errors import BadStatement

_BATCH_EVENTS = 1000


class _Buffer(Protocol):
    def flush(self) -> None: ...


B = TypeVar("B", bound=_Buffer)


class Tables:
    """What a projection's handler gets: its own tables, and the record that it is applying."""

    __slots__ = ("_buffers", "_projector", "_run", "_run_many", "record")

    record: Record

    def __init__(
        self,
        projector: Projector,
        run: Callable[[str, Sequence[object]], list[Row]],
        run_many: Callable[[str, Iterable[Sequence[object]]], None],
    ) -> None:
        self._projector = projector
        self._run = run
        self._run_many = run_many
        self._buffers: dict[object, Any] = {}

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run one statement, with `?` for each parameter, and return its rows."""
        self._refuse_others(sql)
        return self._run(sql, parameters)

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Run one statement for each row of parameters, and ignore what it returns."""
        self._refuse_others(sql)
        if listed := list(rows):
            self._run_many(sql, listed)

    def buffer(self, make: "Callable[[Tables], B]") -> B:
        """Return the one `make(tx)` of this batch of events. Its `flush()` is called when the batch ends.

        A batch is up to 1,000 events of one `append`, or of a rebuild. So a handler that keeps its busiest
        rows in a buffer writes each of them once for the batch, and not once for each event.
        """
        kept: B | None = self._buffers.get(make)
        if kept is None:
            kept = self._buffers[make] = make(self)
        return kept

    def _apply(self, records: Iterable[Record]) -> None:
        handlers = self._projector.handlers
        for count, record in enumerate(records, 1):
            self.record, event = record, record.event
            try:
                for handler in handlers[type(event)]:
                    handler(self, event)
            except BaseException as error:
                self._blame(error, f"{self.record.type} at")
                raise
            if count % _BATCH_EVENTS == 0:
                self._flush()
        if self._buffers:
            self._flush()

    def _flush(self) -> None:
        try:
            while self._buffers:
                self._buffers.pop(next(iter(self._buffers))).flush()
        except BaseException as error:
            self._blame(error, "the events up to")
            raise

    def _blame(self, error: BaseException, what: str) -> None:
        error.add_note(f"projection {self._projector.name!r}, {what} position {self.record.position}")

    def _refuse_others(self, sql: str) -> None:
        for table in effect_of(sql).writes:
            if table not in self._projector.tables:
                raise BadStatement(
                    f"projection {self._projector.name!r} may write only its own tables, not {table}"
                )
