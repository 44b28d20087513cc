"""Triggers: things other than a caller that start runs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import Context
from typing import Any, Protocol

from flowkit.definition.declaration import Declaration
from flowkit.definition.nodes import Node
from flowkit.engine.plans import root_call
from flowkit.engine.settings import Settings
from flowkit.errors import RunPruned
from flowkit.runs.admission import Request, admit, checked_priority
from flowkit.values.failures import as_failure
from journal import Journal, Transaction, WriteTransaction


class Starter(Protocol):
    """What a trigger starts runs with."""

    def __call__(
        self, node: Node[Any], *, id: str, labels: Mapping[str, str] | None = None, priority: int = 0
    ) -> bool:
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


def fire(trigger: Trigger, settings: Settings, tx: WriteTransaction) -> Callable[[Journal], object] | None:
    """Let a trigger start runs and return what it wants called after the commit."""

    def start(
        node: Node[Any], *, id: str, labels: Mapping[str, str] | None = None, priority: int = 0
    ) -> bool:
        call = root_call(node)
        make_headers = settings.observers.header_maker(Context())
        request = Request(
            id,
            call.target,
            call.arguments,
            settings.ceiling,
            labels=labels,
            priority=checked_priority(priority),
            make_headers=make_headers,
        )
        try:
            return admit(tx, request) is None
        except RunPruned:
            return False

    try:
        return Context().run(trigger.fire, tx, start)  # A commit has the context of whoever asked first.
    except (SystemExit, KeyboardInterrupt) as error:
        raise as_failure(error) from error
