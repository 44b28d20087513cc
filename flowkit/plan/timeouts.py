"""What `node.timeout(...)` stands for: a race of the node with a timer that fails."""

from typing import Any

from flowkit.definition import nodes as n
from flowkit.definition.built_in import wait_action
from flowkit.definition.runtime import Suspend, step
from flowkit.definition.scope import current_scope
from flowkit.errors import NodeTimeout
from journal.common.durations import milliseconds


def race_with_timer(bounded: n.Timeout[Any], body_key: str) -> n.Node[Any]:
    """Plan the race. A call's time begins once its arguments exist, and any other node's at once."""
    body, token = bounded.body, current_scope.set(bounded.scope)
    try:
        timer = wait_action("timeout", _time_out)(body.name, bounded.seconds).key(body_key).use()
        if isinstance(body, n.Call) and body.reads:
            timer = n.Then(n.Gather(body.reads, list).use(), timer).use()
        return n.Join("race", [body, timer]).use()
    finally:
        current_scope.reset(token)


def _time_out(_: object, name: str, seconds: float) -> None:
    due = step().started_at + milliseconds(seconds)
    if step().tx.now < due:
        raise Suspend("timer", until=due)
    raise NodeTimeout(f"{name} did not settle within {seconds:g} s")
