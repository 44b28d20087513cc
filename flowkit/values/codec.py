"""Values pass through here before anyone sees them, so a first run sees what a replay will."""

import pathlib
import sys
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.forms import form_of, holds_errors, is_model, signature_of
from flowkit.values.shapes import Shape, Union, is_native, shape_of
from journal import Unstorable
from journal.core.codec import Codec, describe_change
from journal.core.sizes import MAX_DEPTH, TOO_DEEP, SizeLimit, TooDeep, TooLarge, check_size
from projections.flows.events import Typed

T = TypeVar("T")

MAX_VALUE_BYTES = 64 << 20
VALUE_LIMIT = SizeLimit(MAX_VALUE_BYTES, "write it to a file and pass the path")

RECORDED_DEPTH = 10_000
"""The nesting allowed to a value that comes from the journal, which is more than Python can decode."""

_FIXES = {
    "Expected `": ": make the value and its annotation agree",
    "Encoding objects": ": use plain data, or an annotated dataclass, Struct or pydantic model",
}
"""What to do about those of msgspec's complaints that do not say, by how they begin."""


class ValueCodec(Generic[T]):
    """Stores the values of one annotation. Making one raises `TypeError` if that is impossible."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.signature = signature_of(annotation)
        self._native: Codec[T] | None = None
        self._shape: Shape | None = None
        if is_native(annotation):
            self._native = Codec(annotation)
        else:
            self._shape = shape_of(annotation, {})
            self._comparable = not holds_errors(self.signature)  # Exceptions are equal only to themselves.

    def round_trip(self, value: T, what: str) -> tuple[bytes, T]:
        """Return a value's JSON and the value as a reader will see it. `what` names it in an error."""
        return round_trip(self, value, what)

    def decode(self, data: bytes | msgspec.Raw, what: str, *, kind: str = "") -> T:
        """Return the value of some JSON. `kind` is the name of its class, if that is known."""
        try:
            if self._native:
                return self._native.decode(data)
            assert self._shape is not None
            plain = msgspec.json.decode(data)
            value: Any = (
                self._shape.lift(plain, "$", kind=kind)
                if isinstance(self._shape, Union)
                else self._shape.lift(plain, "$")
            )
        except (msgspec.DecodeError, Unstorable, RecursionError) as error:
            raise InvalidValue(f"{what} does not fit its type: {error}") from None
        lifted: T = value
        return lifted

    def _through_shape(self, value: T) -> tuple[bytes, T]:
        assert self._shape is not None
        data = msgspec.json.encode(self._shape.lower(value, "$"))
        copy: T = self._shape.lift(msgspec.json.decode(data), "$")
        if self._comparable and copy != value:
            raise Unstorable(describe_change(value, copy, "$"))
        return data, copy


def round_trip(
    codec: ValueCodec[T], value: T, what: str, max_depth: int = MAX_DEPTH, limit: SizeLimit = VALUE_LIMIT
) -> tuple[bytes, T]:
    """Like `ValueCodec.round_trip`, for a value that has limits of its own."""
    try:
        check_size(value, limit, max_depth)
        data, copy = codec._native.round_trip(value) if codec._native else codec._through_shape(value)
    except (Unstorable, RecursionError) as error:
        raise _refusal(error, what) from None
    if len(data) > limit.most:
        raise InvalidValue(f"{what} {limit.excess(len(data))}")
    return data, copy


def _refusal(error: Exception, what: str) -> InvalidValue:
    if isinstance(error, TooLarge):
        return InvalidValue(f"{what} {error.excess}")
    reason = TOO_DEEP if isinstance(error, RecursionError) else str(error)
    fix = next((fix for start, fix in _FIXES.items() if reason.startswith(start)), "")
    return InvalidValue(f"{what} cannot be stored: {reason}{fix}")


def is_too_deep(data: bytes | str | msgspec.Raw, max_depth: int) -> bool:
    """Return whether some JSON is nested past a depth. Raises `msgspec.DecodeError` if it is not JSON."""
    try:
        check_size(msgspec.json.decode(data), SizeLimit(sys.maxsize, ""), max_depth)
    except (TooDeep, RecursionError):
        return True
    return False


@lru_cache(maxsize=256)
def _codec_of_class(kind: Any) -> ValueCodec[Any]:
    return ValueCodec(kind)


def store_undeclared(value: object, what: str, limit: SizeLimit = VALUE_LIMIT) -> Typed:
    """Encode a value for a reader who knows its type, when the writer does not."""
    kind: Any = type(value)
    try:
        if form_of(kind).kind in ("record", "model") and not isinstance(value, tuple):
            data, _ = round_trip(_codec_of_class(kind), value, what, limit=limit)
            return Typed(msgspec.Raw(data), kind.__name__)
        check_size(value, limit)
        plain = _without_tuples(msgspec.to_builtins(value, enc_hook=_to_plain, str_keys=True))
    except (TypeError, NameError, Unstorable, RecursionError) as error:
        raise _refusal(error, what) from None
    return Typed(msgspec.Raw(round_trip(_codec_of_class(object), plain, what, limit=limit)[0]))


def _to_plain(value: Any) -> object:
    if is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, pathlib.PurePath):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no stored form")


def _without_tuples(plain: object) -> object:
    if isinstance(plain, list | tuple):
        return [_without_tuples(item) for item in plain]
    return {key: _without_tuples(item) for key, item in plain.items()} if isinstance(plain, dict) else plain
