"""Queues: work that a flow hands to whichever worker has the handler.

A queue is an action without code, in a pool of its own. So an item is a run, and is retried, taken
over and cancelled like any other.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from flowkit.definition.action import Action, Implementation
from flowkit.definition.limit import Limit
from flowkit.definition.nodes import Node
from flowkit.definition.raises import Raises
from flowkit.retry import RetryPolicy
from flowkit.values.numbers import checked_count
from journal import Duration

T = TypeVar("T")
U = TypeVar("U")


class QueueOptions(TypedDict, total=False):
    """The options of a `Queue`. They apply to its handler as they do to an action."""

    retry: RetryPolicy
    raises: Raises
    timeout: Duration
    rate: tuple[int, Duration] | Limit
    idempotency_key: Callable[[Any], str]
    """What the handler reads as `step().idempotency_key`. Two offers with one key are still two items."""


@dataclass(frozen=True)
class QueueWorker(Implementation):
    """A queue's handler. An engine that is given one serves the queue."""

    concurrency: int


class Queue(Generic[T, U]):
    """Items of type `payload`, each of which a handler turns into a `success`, by priority and then by age.

    A handler's error is the item's result, unless `retry` says otherwise. If its worker dies, the item
    goes to another, so a handler runs at least once, and under the same `step().idempotency_key`.
    """

    def __init__(
        self, name: str, payload: type[T], success: type[U] | None = None, **options: Unpack[QueueOptions]
    ) -> None:
        self.name = name
        self.action = Action.declare(
            name, payload={"item": payload}, success=success, pool=f"queue/{name}", **options
        )

    def process(self, item: T) -> Node[U]:
        """Offer an item, and wait for its result."""
        return self.action(item)

    def worker(
        self, handler: Callable[[T], U] | Callable[[T], Awaitable[U]], *, concurrency: int = 1
    ) -> QueueWorker:
        """Return a worker for `Engine(implementations=[...])`, which takes `concurrency` items at a time."""
        code = self.action.implement(handler)
        return QueueWorker(code.action, code.fn, code.override, checked_count(concurrency, "concurrency"))
