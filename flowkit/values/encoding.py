"""Turning the values of one type into JSON and back, and refusing any that would not come back equal.

A value may hold exceptions, and an exception holds values. So this module is told how exceptions are
stored, and both `failures` and `codec` build on it.
"""

from typing import Any, Generic, TypeVar, cast

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.forms import holds_errors, holds_sets, signature_of
from flowkit.values.ordered_sets import with_ordered_sets
from flowkit.values.shapes import Shape, Union, is_native, shape_of
from journal import Unstorable
from journal.core.codec import Codec, describe_change
from journal.core.sizes import MAX_DEPTH, TOO_DEEP, SizeLimit, TooLarge, check_size

T = TypeVar("T")

MAX_VALUE_BYTES = 64 << 20
VALUE_LIMIT = SizeLimit(MAX_VALUE_BYTES, "write it to a file and pass the path")

_FIXES = {
    "Expected `": ": make the value and its annotation agree",
    "Encoding objects": ": use plain data, or an annotated dataclass, Struct or pydantic model",
}
"""Advice to add to those of msgspec's messages that give none, by how they begin."""


class Encoding(Generic[T]):
    """Stores the values of one annotation: with msgspec alone if it can, and otherwise through a shape."""

    def __init__(self, annotation: Any, errors: Shape) -> None:
        self.signature = signature_of(annotation)
        self._comparable = not holds_errors(self.signature)  # Exceptions are equal only to themselves.
        self._holds_sets = holds_sets(annotation)
        self.has_loose_json = self._holds_sets or not self._comparable
        """Whether equal values may differ in their JSON: by the order of a set, or by a traceback."""
        self._coder: Codec[T] | Shape = (
            Codec(annotation) if is_native(annotation) else shape_of(annotation, errors, {})
        )

    def round_trip(
        self, value: T, what: str, depth: int = MAX_DEPTH, limit: SizeLimit = VALUE_LIMIT
    ) -> tuple[bytes, T]:
        """Return a value's JSON and the value that is read back from it, or raise `InvalidValue`."""
        try:
            check_size(value, limit, depth)
            if self._holds_sets:  # So that the JSON is the same in every process.
                value = with_ordered_sets(value)
            if isinstance(self._coder, Codec):
                data, copy = self._coder.round_trip(value)
            else:
                data = msgspec.json.encode(self._coder.to_data(value, "$"))
                copy = self._coder.from_data(msgspec.json.decode(data), "$")
                if self._comparable and copy != value:
                    raise Unstorable(describe_change(value, copy, "$"))
            if self._holds_sets:
                copy = with_ordered_sets(copy)
        except (Unstorable, RecursionError) as error:
            raise cannot_store(error, what) from None
        if len(data) > limit.most:
            raise InvalidValue(f"{what} {limit.excess(len(data))}")
        return data, copy

    def decode(self, data: bytes | msgspec.Raw, what: str, kind: str = "") -> T:
        """Return the value of some JSON. `kind` chooses a member of a union by the name of its class."""
        try:
            if isinstance(self._coder, Codec):
                value = self._coder.decode(data)
            elif isinstance(self._coder, Union):
                value = cast(T, self._coder.from_data(msgspec.json.decode(data), "$", kind=kind))
            else:
                value = self._coder.from_data(msgspec.json.decode(data), "$")
            return with_ordered_sets(value) if self._holds_sets else value
        except (msgspec.DecodeError, Unstorable, RecursionError) as error:
            raise InvalidValue(f"{what} does not fit its type: {error}") from None


def cannot_store(error: Exception, what: str) -> InvalidValue:
    """Return the error to raise for a value that could not be encoded."""
    if isinstance(error, TooLarge):
        return InvalidValue(f"{what} {error.excess}")
    reason = TOO_DEEP if isinstance(error, RecursionError) else str(error)
    fix = next((fix for start, fix in _FIXES.items() if reason.startswith(start)), "")
    return InvalidValue(f"{what} cannot be stored: {reason}{fix}")
