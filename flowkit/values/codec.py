"""Values pass through here before anyone sees them, so a first run sees what a replay will."""

import pathlib
import sys
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import msgspec

from flowkit.values.arrays import as_builtin
from flowkit.values.encoding import VALUE_LIMIT, Encoding, cannot_store, exact_form_in
from flowkit.values.failures import ErrorShape
from flowkit.values.forms import form_of, is_model
from flowkit.values.iterables import list_iterables
from flowkit.values.losses import refuse_lost_attributes, refuse_lost_subclasses
from flowkit.values.models import is_pydantic_type, refuse_secrets_in
from flowkit.values.ordered_sets import with_ordered_sets
from flowkit.values.validators import reader_of
from journal import Unstorable
from journal.core.sizes import SizeLimit, TooDeep, check_size
from projections.flows.events import Typed

T = TypeVar("T")


RECORDED_DEPTH = 10_000
"""The nesting allowed to a value that comes from the journal, which is more than Python can decode."""


class ValueCodec(Generic[T]):
    """Stores the values of one annotation. Making one raises `TypeError` if that is impossible."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.encoding: Encoding[T] = Encoding(annotation, ErrorShape(annotation))
        self.signature = self.encoding.signature

    def round_trip(self, value: T, what: str) -> tuple[bytes, T]:
        """Return a value's JSON and the value as a reader will see it. `what` names it in an error."""
        return self.encoding.round_trip(value, what)

    def recall(self, data: bytes | msgspec.Raw, what: str) -> T:
        """Return a recorded value."""
        return self.encoding.recall(data, what)

    def decode(self, data: bytes | msgspec.Raw, what: str, *, kind: str = "") -> T:
        """Return the value of JSON from outside. `kind` is the name of its class, if that is known."""
        return self.encoding.decode(data, what, kind)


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


def store_undeclared(
    value: object, what: str, limit: SizeLimit = VALUE_LIMIT, *, for_display: bool = False
) -> Typed:
    """Encode a value for a reader who knows its type, when the writer does not.

    A value that is only `for_display` is not refused for holding more than its fields and items.
    """
    kind: Any = type(value)
    try:
        if form_of(kind).kind in ("record", "model") and not isinstance(value, tuple):
            data = _codec_of_class(kind).encoding.plain_json(value, what, limit)
            if not for_display:
                refuse_lost_attributes(value)
            return Typed(msgspec.Raw(data), kind.__name__)
        check_size(value, limit)
        hook = _to_plain if for_display else partial(_to_plain_without_loss, what)
        plain = _without_tuples(msgspec.to_builtins(with_ordered_sets(value), enc_hook=hook, str_keys=True))
        if not for_display:
            refuse_lost_attributes(value)
        if exact_form_in(plain):  # It would be read without validation.
            raise Unstorable('"$exact" marks a stored form: use another word')
    except (TypeError, NameError, Unstorable, RecursionError) as error:
        raise cannot_store(error, what) from None
    return Typed(msgspec.Raw(_codec_of_class(object).encoding.plain_json(plain, what, limit)))


def _to_plain_without_loss(what: str, value: Any) -> object:
    plain = _to_plain(value)
    kind: Any = type(value)
    if is_model(kind):
        refuse_lost_subclasses(value)
        if reader_of(kind).may_write_other_json:  # It must read back, like one that is sent alone.
            _codec_of_class(kind).encoding.plain_json(value, f"the {kind.__name__} in {what}", VALUE_LIMIT)
    return plain


def _to_plain(value: Any) -> object:
    kind: Any = type(value)
    if is_model(kind):
        list_iterables(value)
        refuse_secrets_in(value.model_dump())
        return value.model_dump(mode="json", by_alias=True)
    if is_pydantic_type(kind):
        return msgspec.json.decode(_codec_of_class(kind).encoding.plain_json(value, "it", VALUE_LIMIT))
    if isinstance(value, pathlib.PurePath):
        return str(value)
    if (builtin := as_builtin(value)) is not value:
        return builtin
    raise TypeError(f"{type(value).__name__} has no stored form")


def _without_tuples(plain: object) -> object:
    if isinstance(plain, list | tuple):
        return [_without_tuples(item) for item in plain]
    return {key: _without_tuples(item) for key, item in plain.items()} if isinstance(plain, dict) else plain
