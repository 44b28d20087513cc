"""Declaring a projection."""

from collections.abc import Callable
from typing import Any, TypeVar

from journal import Event, Tables
from journal.core.statements import split_schema
from journal.errors import BadDefinition

E = TypeVar("E", bound=Event)


class Projection:
    """Tables that are a function of the log, and the handlers that compute them.

    A handler reads only its event, `tx.record` and this projection's tables, since it must do the
    same on every replay. Raise `version` whenever the schema or a handler changes: the tables are
    then rebuilt, atomically, when the journal is next opened.
    """

    def __init__(self, name: str, *, version: int, schema: str) -> None:
        self.name = name
        self.version = version
        self.statements, self.tables = split_schema(schema)
        self.handlers: dict[type[Event], list[Callable[[Tables, Any], None]]] = {}
        for table in self.tables:
            if table == "events" or table.startswith("journal_"):
                raise BadDefinition(f"the table name {table} belongs to the journal: choose another")

    def on(self, *kinds: type[E]) -> Callable[[Callable[[Tables, E], None]], Callable[[Tables, E], None]]:
        """Register a handler for events of these classes. Handlers run in the order registered."""
        if not kinds or not all(isinstance(kind, type) and issubclass(kind, Event) for kind in kinds):
            raise BadDefinition(f"name the events to handle, as in `@{self.name}.on(Deposited)`")

        def register(handler: Callable[[Tables, E], None]) -> Callable[[Tables, E], None]:
            for kind in kinds:
                self.handlers.setdefault(kind, []).append(handler)
            return handler

        return register

    def __repr__(self) -> str:
        return f"Projection({self.name!r}, version={self.version})"
