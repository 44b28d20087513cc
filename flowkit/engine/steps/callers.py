"""Which task or thread of an action's code is asking, in terms that a replay will find again.

A task is known by the coroutines that it and its parents run, and by the last step that it has awaited.
Both travel in a context variable, so a new task or thread starts from where its parent stood.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple

from flowkit.definition.identity import digest
from flowkit.definition.nodes import Call, Node
from flowkit.definition.references import Known
from flowkit.values.forms import stored_fields


class Caller:
    """One task or thread. The code's own has no `lineage`."""

    __slots__ = ("awaits", "born", "lineage", "on_behalf_of", "owner", "sleeps")

    def __init__(self, owner: object, lineage: str, born: int, on_behalf_of: "Caller | None" = None) -> None:
        self.owner = owner
        """A thread's id, a weak reference to a task, or nothing for a task that has yet to ask."""
        self.lineage = lineage
        self.born = born
        """How many of the code's awaits had ended before it began, at the least."""
        self.on_behalf_of = on_behalf_of
        """Its parent, if it is a task made of one node, as `asyncio.wait_for` makes before Python 3.12."""
        self.awaits = 0
        self.sleeps = 0
        """How often it has called `asyncio.sleep` since it last awaited a node."""


class Place(NamedTuple):
    """Where in the code a call is made."""

    callers: "Callers"
    caller: Caller
    after: str = ""
    """The key of the last step that was awaited on the way here."""
    arguments: str = ""
    """A digest of the names and numbers that its tasks were started with."""
    timers: tuple[Any, ...] = ()
    """The timeouts that were set on the way here, outermost first."""

    def enter(self) -> None:
        _place.set(self)


_place: ContextVar[Place | None] = ContextVar("flowkit_place", default=None)


class Callers:
    """The tasks and threads of one run of an action's code."""

    def __init__(self, task: object, thread: int | None) -> None:
        self.ended_awaits = 0
        self.start = Place(self, Caller(None, "", 0))
        self.of_timers = Place(self, Caller(None, "timers", 0))
        self._main_owners = weakref.ref(task), thread

    def here(self, task: object | None) -> Place:
        """Return the place of a task, or with none, of the current thread."""
        owner = threading.get_ident() if task is None else weakref.ref(task)
        if (place := _place.get()) is None or place.callers is not self:
            place = self.start
        caller = place.caller
        if owner == caller.owner or (not caller.lineage and owner in self._main_owners):
            return place
        if task is not None and caller.lineage and caller.owner is None:
            caller.owner = owner
            return place
        place = place._replace(caller=Caller(owner, digest(caller.lineage), caller.born))
        place.enter()
        return place

    @contextmanager
    def starting_task(self, parent: object | None, coroutine: object) -> Iterator[Place]:
        """Give a task that is made in the block a place of its own."""
        place = self.here(parent)
        lineage = digest(place.caller.lineage, getattr(coroutine, "__qualname__", ""))
        arguments = digest(place.arguments, describe_coroutine(coroutine))
        caller = Caller(
            None, lineage, self.ended_awaits, place.caller if isinstance(coroutine, Node) else None
        )
        token = _place.set(place := place._replace(caller=caller, arguments=arguments))
        try:
            yield place
        finally:
            _place.reset(token)


def describe_coroutine(coroutine: object) -> str:
    """Describe what a coroutine or a node was called with, by the names and numbers near the surface."""
    if isinstance(coroutine, Call):
        return repr(
            [
                coroutine.name,
                *(each.data[:200] for each in coroutine.arguments.values() if type(each) is Known),
            ]
        )
    if (frame := getattr(coroutine, "cr_frame", None)) is None:
        return ""
    code, given = frame.f_code, frame.f_locals
    arguments = (given.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return repr([code.co_name, *(_names_and_numbers(each) for each in arguments)])


def _names_and_numbers(value: Any) -> list[object]:
    """Of a record, a tuple or a dict, take the members. Anything else may be a state that changes."""
    if isinstance(value, dict | tuple):
        members = islice(value.values() if isinstance(value, dict) else value, 8)
    else:
        kind: Any = type(value)
        members = islice([getattr(value, name, None) for name in stored_fields(kind)] or [value], 8)
    return [each[:200] if type(each) is str else each for each in members if type(each) in (str, int)]
