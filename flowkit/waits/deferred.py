"""Deferred results: a wait point that something outside completes, knowing only a token."""

from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from flowkit.definition.built_in import wait_action
from flowkit.definition.combinators import done, fail
from flowkit.definition.nodes import Node
from flowkit.definition.runtime import step
from flowkit.errors import DeferredInterrupted, Refused
from flowkit.runs import inbox
from flowkit.runs.lookup import existing
from flowkit.runs.tokens import Token
from flowkit.values.codec import RECORDED_DEPTH, ValueCodec
from flowkit.values.failures import record_error
from flowkit.values.masking import refuse_secret
from flowkit.waits.signals import wait_for
from journal import Duration, Journal, Transaction, WriteTransaction
from projections.flows.events import Signalled, Typed

T = TypeVar("T")


class HasJournal(Protocol):
    """All that completing a deferred needs of an `Engine`."""

    @property
    def journal(self) -> Journal: ...


class Deferred(Generic[T]):
    """A named result of one run. Hand out its `token`, and `wait` for it. The first completion stands.

    For a durable race, give several waits to `race` or `first_success`.
    """

    def __init__(self, name: str, type: type[T] | Any = Any) -> None:
        self.name = inbox.checked_label(name, "a deferred's name")
        self._codec: ValueCodec[T] = ValueCodec(type)

    def token(self) -> Node[str]:
        """Give the token that addresses this deferred in the run that is running."""
        return wait_action("token", _token, str)(self.name)

    def token_for(self, flow: str, run: str) -> str:
        """Return the token for a run of a flow. The run must have been started by the time it is used."""
        return str(Token(flow, run, self.name))

    def wait(self, token: str | None = None, *, timeout: Duration | None = None) -> Node[T]:
        """Wait until it is completed, and give its value or fail with its error.

        A `token` must address this deferred in this run: a wait for any other would never end.
        """
        waiting: Node[T] = wait_for(self.name, self._codec.annotation, timeout=timeout)
        return (
            waiting
            if token is None
            else wait_action("own_token", _require_own)(self.name, token).then(waiting)
        )

    def into(self, node: Node[T]) -> Node[T]:
        """Run a node, and complete this deferred with how that ended."""
        succeed, fail_with = wait_action("succeed", _succeed), wait_action("fail", _fail)
        guarded = node.catch(Exception, lambda error: fail_with(self.name, error).then(fail(error)))
        stored = guarded.map(partial(_encode, self._codec))
        return succeed(self.name, stored.output).then(done(guarded.output))

    def succeed(self, engine: HasJournal, token: str, value: T) -> bool:
        """Complete it with a value. Return false if it was complete already."""
        with engine.journal.write() as tx:
            return self._complete(token, self._success(value), tx)

    async def asucceed(self, engine: HasJournal, token: str, value: T) -> bool:
        """Like `succeed`, without blocking the event loop."""
        return await engine.journal.awrite(partial(self._complete, token, self._success(value)))

    def fail(self, engine: HasJournal, token: str, error: Exception | None = None) -> bool:
        """Complete it with an error. With none, the run that waits ends, and no `.catch` can stop that."""
        with engine.journal.write() as tx:
            return self._complete(token, self._failure(error), tx)

    async def afail(self, engine: HasJournal, token: str, error: Exception | None = None) -> bool:
        """Like `fail`, without blocking the event loop."""
        return await engine.journal.awrite(partial(self._complete, token, self._failure(error)))

    def _success(self, value: T) -> Signalled:
        data = self._codec.encoding.json_to_send(value, "the deferred's value")
        refuse_secret(data, "the deferred's value")
        return Signalled(self.name, Typed(msgspec.Raw(data)))

    def _failure(self, error: Exception | None) -> Signalled:
        given = DeferredInterrupted(f"{self.name} will never be completed") if error is None else error
        return Signalled(self.name, error=record_error(given))

    def _complete(self, token: str, completion: Signalled, tx: WriteTransaction) -> bool:
        return inbox.signal(tx, _run_of(tx, self.name, token), completion)


def _run_of(tx: Transaction, name: str, token: str) -> str:
    address = Token.parse(token)
    if address.name != name or existing(tx, address.run).flow != address.flow:
        message = f"this token is for {address.name!r} of {address.flow}: use it with that deferred"
        raise Refused("deferred_mismatch", message)
    return address.run


def _require_own(_: object, name: str, token: str) -> None:
    if (run := Token.parse(token).run) != step().run_id:
        message = f"this token is for run {run!r}, and only that run can wait for it: pass the result on"
        raise Refused("foreign_execution", message)
    _run_of(step().tx, name, token)


def _encode(codec: ValueCodec[T], value: T) -> bytes:  # Its name is part of stored keys.
    return codec.encoding.json_to_send(value, "the deferred's value", RECORDED_DEPTH)


def _token(_: object, name: str) -> str:
    run = existing(step().tx, step().run_id)
    return str(Token(run.flow, run.id, name))


def _succeed(_: object, name: str, value: bytes) -> None:
    inbox.signal(step().tx, step().run_id, Signalled(name, Typed(msgspec.Raw(value))))


def _fail(_: object, name: str, error: Exception) -> None:
    inbox.signal(step().tx, step().run_id, Signalled(name, error=record_error(error)))
