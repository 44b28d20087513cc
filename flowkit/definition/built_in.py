"""How the waits are made: each is a transactional action that raises `Suspend` until it can return.

So a wait is an ordinary step, with a key and a record, and looking for what it waits for is atomic
with saying that it waits.
"""

import inspect
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from flowkit.definition.action import Action
from flowkit.definition.contract import Contract
from flowkit.values.codec import ValueCodec


def wait_action(
    name: str, check: Callable[..., Any], result: Any = None, *, must_use: bool = False
) -> Action[..., Any]:
    """Declare a wait. `check` takes the codec of `result` first, and then the call's arguments."""
    # `A | B` equals `B | A`, but JSON from outside is read as the first member that fits.
    spelling = repr(result) if typing.get_origin(result) else None
    return _declare(name, check, result, spelling, must_use)


@lru_cache(maxsize=512)
def _declare(
    name: str, check: Callable[..., Any], result: Any, spelling: str | None, must_use: bool
) -> Action[..., Any]:
    _, *parameters = inspect.signature(check).parameters
    hints = typing.get_type_hints(check)
    contract = Contract.of_fields(name, {parameter: hints[parameter] for parameter in parameters}, result)
    contract.takes_plain_values = True
    codec: ValueCodec[Any] = contract.result
    declared: Action[..., Any] = Action(
        contract, lambda *arguments: check(codec, *arguments), transactional=True
    )
    declared.built_in, declared.must_use = True, must_use
    return declared
