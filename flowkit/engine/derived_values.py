"""Checking the values that a replay works out again, such as a flow's result or a child's input.

A value that a run has already recorded is never refused. An earlier version may have accepted deeper
values, and an earlier process may not have known that a value was a secret.
"""

from collections.abc import Callable, Iterator, Mapping
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

import msgspec

from flowkit.definition.declaration import Declaration
from flowkit.definition.variables import Propagation
from flowkit.errors import InvalidValue
from flowkit.values.codec import RECORDED_DEPTH, is_too_deep
from flowkit.values.masking import refuse_secret
from journal.core.sizes import MAX_DEPTH
from projections.flows import History

T = TypeVar("T")


def recorded_values(history: History) -> Iterator[msgspec.Raw]:
    """Yield the JSON of each value that a run's round has been given: its input, variables and results."""
    yield history.input
    yield from history.variables.values()
    for step in list(history.steps.values()):  # An action's thread may ask while the loop adds one.
        if step.completion is not None:
            yield step.completion.value


def store_derived(store: Callable[[int], T], history: History) -> T:
    """Call `store` with the nesting that the run's values may have."""
    try:
        return store(MAX_DEPTH)
    except InvalidValue:
        if not any(is_too_deep(value, MAX_DEPTH) for value in recorded_values(history)):
            raise
    return store(RECORDED_DEPTH)


def stored_input(
    target: Declaration[..., Any], arguments: Mapping[str, Any], history: History, what: str
) -> msgspec.Raw:
    """Return the JSON of a call that is recorded whole, to be made later."""
    data = target.contract.encode(store_derived(partial(target.contract.store, arguments), history))
    refuse_secret(data, what, recorded=recorded_values(history))
    return msgspec.Raw(data)


def stored_variables(variables: Propagation, context: Context, history: History) -> dict[str, msgspec.Raw]:
    """Return the propagated variables at a place in a run, for a child or an undo."""
    return variables.store(context, recorded=partial(recorded_values, history))
