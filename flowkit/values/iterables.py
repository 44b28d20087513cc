"""pydantic makes an iterator of a field that is declared `Iterable`, as the content of an SDK's message is.

Reading one uses it up. So a list takes its place before a model is written, and after one is read.
"""

from functools import partial
from itertools import islice
from typing import Any

from flowkit.values.differences import parts_of, with_parts_replaced
from journal import Unstorable

MAX_ITEMS = 1_000_000


def list_iterables(value: object) -> None:
    """Replace each of pydantic's iterators within a value, in place, so that its owner loses nothing."""
    _listed(value, {})


def _listed(value: Any, seen: dict[int, Any]) -> Any:
    if type(value).__name__ == "ValidatorIterator":
        if id(value) not in seen:  # Copies of a model share it.
            seen[id(value)] = value, _listed(_items_of(value), seen)
        return seen[id(value)][1]
    if id(value) in seen or not (parts := parts_of(value)):
        return value
    seen[id(value)] = value
    changed = {step: new for step, part in parts.items() if (new := _listed(part, seen)) is not part}
    return with_parts_replaced(
        value, [((step,), partial(_in_place_of, new)) for step, new in changed.items()]
    )


def _in_place_of(new: object, _: object) -> object:
    return new


def _items_of(iterator: Any) -> list[object]:
    if iterator.index:
        raise Unstorable("an `Iterable` of a pydantic model has already been read: declare it as a list")
    try:
        items = list(islice(iterator, MAX_ITEMS + 1))
    except ValueError as error:
        raise Unstorable(
            f"an `Iterable` of a pydantic model is invalid: {' '.join(str(error).split())}"
        ) from None
    if len(items) > MAX_ITEMS:
        raise Unstorable(f"an `Iterable` of a pydantic model has over {MAX_ITEMS:,} items: pass fewer")
    return items
