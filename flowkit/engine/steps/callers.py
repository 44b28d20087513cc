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

    __slots__ = ("awaits", "awaits_before_start", "lineage", "on_behalf_of", "owner", "sleeps")

    def __init__(
        self, owner: object, lineage: str, awaits_before_start: int, on_behalf_of: "Caller | None" = None
    ) -> None:
        self.owner = owner
        """A thread's id, a weak reference to a task, or nothing for a task that has yet to ask."""
        self.lineage = lineage
        self.awaits_before_start = awaits_before_start
        """How many of the code's awaits had ended before it began, at the least."""
        self.on_behalf_of = on_behalf_of
        """Its parent, if it is a task made of one node, as `asyncio.wait_for` makes before Python 3.12."""
        self.awaits = 0
        self.sleeps = 0
        """How often it has called `asyncio.sleep` since it last awaited a node."""


class CallerPosition(NamedTuple):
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
        current_position.set(self)


current_position: ContextVar[CallerPosition | None] = ContextVar("flowkit_position", default=None)


class Callers:
    """The tasks and threads of one run of an action's code."""

    def __init__(self, task: object, thread: int | None) -> None:
        self.ended_awaits = 0
        self.start = CallerPosition(self, Caller(None, "", 0))
        self.of_timers = CallerPosition(self, Caller(None, "timers", 0))
        self._main_owners = task and weakref.ref(task), thread

    def here(self, task: object | None) -> CallerPosition:
        """Return the position of a task, or with none, of the current thread."""
        owner = threading.get_ident() if task is None else weakref.ref(task)
        if (position := current_position.get()) is None or position.callers is not self:
            position = self.start
        caller = position.caller
        if owner == caller.owner or (not caller.lineage and owner in self._main_owners):
            return position
        if task is not None and caller.lineage and caller.owner is None:
            caller.owner = owner
            return position
        position = position._replace(caller=Caller(owner, digest(caller.lineage), caller.awaits_before_start))
        position.enter()
        return position

    @contextmanager
    def starting_task(self, parent: object | None, coroutine: object) -> Iterator[CallerPosition]:
        """Give a task that is made in the block a position of its own."""
        position = self.here(parent)
        lineage = digest(position.caller.lineage, getattr(coroutine, "__qualname__", ""))
        arguments = digest(position.arguments, describe_coroutine(coroutine))
        caller = Caller(
            None, lineage, self.ended_awaits, position.caller if isinstance(coroutine, Node) else None
        )
        token = current_position.set(position := position._replace(caller=caller, arguments=arguments))
        try:
            yield position
        finally:
            current_position.reset(token)


def describe_coroutine(coroutine: object) -> str:
    """Describe a coroutine's or a node's arguments, by the strings and integers in their top level."""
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
