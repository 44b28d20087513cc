"""Triggers: things other than a caller that start runs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Protocol

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.declaration import Declaration
from flowkit.definition.nodes import Node
from flowkit.engine.plans import root_call
from flowkit.errors import RunPruned
from flowkit.runs.admission import Request, admit
from flowkit.values.failures import as_failure
from journal import Journal, Transaction, WriteTransaction


class Starter(Protocol):
    """What a trigger starts runs with."""

    def __call__(self, node: Node[Any], *, id: str, labels: Mapping[str, str] | None = None) -> bool:
        """Admit a run in the trigger's transaction, and return false if it existed."""


class Trigger(Protocol):
    """Given to `Engine(triggers=[...])`. What it appends commits with the runs that it starts.

    Any number of workers may hold the same trigger, so `fire` must decide from its own transaction.
    """

    @property
    def flows(self) -> Iterable[Declaration[..., Any]]:
        """What it starts."""

    @property
    def topics(self) -> Collection[str]:
        """The journal's topics that are rung when it may have become due."""

    def prepare(self, journal: Journal) -> None:
        """Attach the projections and events that it needs. Called once, before any other method."""

    def due_at(self, tx: Transaction) -> int | None:
        """Return when it next has something to start: any time up to `tx.now` if it has now."""

    def fire(self, tx: WriteTransaction, start: Starter) -> Callable[[Journal], object] | None:
        """Start what is due, or a bounded part of it.

        A function that it returns is called as one given to `step().after_commit` is.
        """


def fire(trigger: Trigger, ceiling: Ceiling, tx: WriteTransaction) -> Callable[[Journal], object] | None:
    """Let a trigger start runs under a ceiling, and return what it wants called after the commit."""

    def start(node: Node[Any], *, id: str, labels: Mapping[str, str] | None = None) -> bool:
        call = root_call(node)
        try:
            return admit(tx, Request(id, call.target, call.arguments, ceiling, labels=labels)) is None
        except RunPruned:
            return False

    try:
        return trigger.fire(tx, start)
    except (SystemExit, KeyboardInterrupt) as error:
        raise as_failure(error) from error
