"""Waiting for signals and messages. One that does not fit its type is set aside, and the wait goes on."""

import math
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any, TypeVar, overload

from flowkit.definition.built_in import wait_action
from flowkit.definition.nodes import Node
from flowkit.definition.runtime import FailAfterAppending, Suspend, step
from flowkit.errors import DeclarationError, InvalidValue, WaitTimeout
from flowkit.runs.inbox import checked_label
from flowkit.runs.topics import message_topic, signal_topic
from flowkit.runs.transitions import offer_messages
from flowkit.values.codec import ValueCodec
from flowkit.values.failures import rebuild_error
from flowkit.waits.arguments import planned_duration, planned_label, seconds_to_wait
from journal import Duration
from journal.common.durations import milliseconds
from projections.flows import inbox
from projections.flows.events import MessageTaken, SignalRefused, stream_of

T = TypeVar("T")


@overload
def wait_for(name: str, type: type[T], *, timeout: Duration | None = None) -> Node[T]: ...
@overload
def wait_for(name: str, type: Any = ..., *, timeout: Duration | None = None) -> Node[Any]: ...
def wait_for(name: str, type: Any = Any, *, timeout: Duration | None = None) -> Node[Any]:
    """Wait for `engine.signal(id, name, value)`, which may come first. A name is signalled once per run."""
    return _wait_node("wait_for", _wait_for, planned_label(name, "a signal's name"), type, timeout)


@overload
def receive(name: str, type: type[T], *, timeout: Duration | None = None) -> Node[T]: ...
@overload
def receive(name: str, type: Any = ..., *, timeout: Duration | None = None) -> Node[Any]: ...
def receive(name: str, type: Any = Any, *, timeout: Duration | None = None) -> Node[Any]:
    """Take the oldest message queued by `engine.send(id, name, value)`, or wait for one."""
    return _wait_node("receive", _receive, planned_label(name, "a message's name"), type, timeout)


def _wait_node(
    wait: str, check: Callable[..., Any], name: str, type: Any, timeout: Duration | None
) -> Node[Any]:
    if not isinstance(type, Hashable):
        raise DeclarationError(
            f"{wait} takes the type of the value, such as `int` or a dataclass, not {type!r}"
        )
    return wait_action(wait, check, type)(name, planned_duration(timeout, "timeout"))


def _wait_for(codec: ValueCodec[T], name: str, timeout: timedelta | float | None) -> T:
    tx, run = step().tx, step().run_id
    refusal = ""
    if signal := inbox.signal(tx, run, checked_label(name, "a signal's name"), _last_moment(timeout)):
        if signal.error is not None:
            raise rebuild_error(signal.error)
        assert signal.value is not None
        try:
            return codec.encoding.decode(
                signal.value.data, "the last signal", signal.value.kind, signal.details
            )
        except InvalidValue as error:
            refusal = f" ({error})"
            tx.append(stream_of(run), SignalRefused(name, str(error)))
            step().log.warning("a signal was set aside", name=name, error=str(error))
    raise _still_waiting("signal", name, signal_topic(run, name), timeout, refusal)


def _receive(codec: ValueCodec[T], name: str, timeout: timedelta | float | None) -> T:
    tx, run = step().tx, step().run_id
    refusal = ""
    while queued := inbox.next_message(
        tx, run, checked_label(name, "a message's name"), _last_moment(timeout)
    ):
        sent, message = queued
        try:
            value = codec.encoding.decode(
                message.value.data, "the last message", message.value.kind, message.details
            )
        except InvalidValue as error:
            refusal = f" ({error})"
            tx.append(stream_of(run), MessageTaken(name, sent, refused=str(error)))
            step().log.warning("a message was set aside", name=name, error=str(error))
        else:
            tx.append(stream_of(run), MessageTaken(name, sent, step().address))
            return value
    outcome = _still_waiting("message", name, message_topic(run, name), timeout, refusal)
    if isinstance(outcome, WaitTimeout) and step().waited:
        offer_messages(tx, run)  # It may have been woken for one that came too late for it.
        raise FailAfterAppending(outcome)
    raise outcome


def _due(timeout: Duration) -> int:
    return step().started_at + milliseconds(seconds_to_wait(timeout, "timeout"))


def _last_moment(timeout: Duration | None) -> float:
    """Return the latest time at which a signal or a message is in time, however late a worker looks."""
    return _due(timeout) if timeout is not None and step().waited else math.inf


def _still_waiting(reason: str, name: str, topic: str, timeout: Duration | None, refusal: str) -> Exception:
    due = None if timeout is None else _due(timeout)
    if due is not None and step().tx.now >= due:
        return WaitTimeout(f"no {reason} named {name!r} came in time")
    return Suspend(reason, topic=topic, until=due, detail=name + refusal)
