"""Turning the values of one type into JSON and back, and refusing any that would not come back the same.

A value has its usual JSON wherever that loses nothing. Otherwise it has its exact form, which is wrapped
in whichever of `["$exact", data]` and `{"$exact": data}` is no usual JSON of its type. So neither is ever
taken for the other, and a release that knows only the first refuses the second.

A value may hold exceptions, and an exception holds values. So this module is told how exceptions are
stored, and both `failures` and `codec` build on it.
"""

from contextlib import suppress
from datetime import datetime, time
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.details import details_of, with_details
from flowkit.values.differences import describe_loss, hides_nothing, is_equal, is_same, may_hide_state
from flowkit.values.forms import forms_within, holds_errors, signature_of
from flowkit.values.models import Written, refuse_unstorable_fields
from flowkit.values.ordered_sets import with_ordered_sets
from flowkit.values.parts import Shape
from flowkit.values.restoring import restore, runs_code
from flowkit.values.shapes import ShapeMaker, Union, is_native
from journal import Unstorable
from journal.core.codec import Codec
from journal.core.sizes import MAX_DEPTH, TOO_DEEP, SizeLimit, TooLarge, check_size

T = TypeVar("T")

MAX_VALUE_BYTES = 64 << 20
VALUE_LIMIT = SizeLimit(MAX_VALUE_BYTES, "write it to a file and pass the path")

_FIXES = {
    "Expected `": ": make the value and its annotation agree",
    "Encoding objects": ": use plain data, or an annotated dataclass, Struct or pydantic model",
}
"""Advice to add to those of msgspec's messages that give none, by how they begin."""

_encode = msgspec.json.Encoder(enc_hook=Written.with_unset).encode
_encode_plain = msgspec.json.Encoder(enc_hook=Written.plain).encode


class Encoding(Generic[T]):
    """Stores the values of one annotation: with msgspec alone if it can, and otherwise through a shape."""

    def __init__(self, annotation: Any, errors: Shape) -> None:
        self.signature = signature_of(annotation)
        forms = list(forms_within(annotation))
        self._annotation, self._errors = annotation, errors
        self._holds_sets = any(form.kind in ("set", "frozenset") for form in forms)
        self._equality_is_enough = not any(
            form.subject in (datetime, time) or (form.kind == "record" and may_hide_state(form.subject))
            for form in forms
        )
        self._runs_code = any(map(runs_code, forms))
        self.has_loose_json = self._holds_sets or holds_errors(self.signature)
        """Whether equal values may differ in their JSON: by the order of a set, or by a traceback."""
        self._coder: Codec[T] | Shape = (
            Codec(annotation)
            if is_native(annotation)
            else ShapeMaker(errors, exact=False).shape_of(annotation)
        )
        refuse_unstorable_fields(annotation)

    def round_trip(
        self, value: T, what: str, depth: int = MAX_DEPTH, limit: SizeLimit = VALUE_LIMIT
    ) -> tuple[bytes, T]:
        """Return a value's JSON and the value that is read back from it, or raise `InvalidValue`."""
        try:
            check_size(value, limit, depth)
            if self._holds_sets:  # So that the JSON is the same in every process.
                value = with_ordered_sets(value)
            try:
                data, copy = self._write_usual(value)
            except Unstorable as fault:
                data, copy = self._write_exact(value, fault)
            if self._holds_sets:
                copy = with_ordered_sets(copy)
        except (Unstorable, RecursionError) as error:
            raise cannot_store(error, what) from None
        if len(data) > limit.most:
            raise InvalidValue(f"{what} {limit.excess(len(data))}")
        return data, copy

    def plain_json(self, value: T, what: str, limit: SizeLimit) -> bytes:
        """Return JSON for a reader who may not know the type. It comes back equal, but no more than that."""
        data, copy = self.round_trip(value, what, limit=limit)
        if b'"$exact"' not in data and b'"$unset"' not in data:
            return data
        try:
            data = self._plain(copy)
            plain = with_details(self._read_usual(data), details_of(copy))
            if not (is_equal(copy, plain) or holds_errors(self.signature)):
                raise Unstorable(describe_loss(copy, plain))
        except (msgspec.ValidationError, Unstorable) as error:
            raise cannot_store(error, what) from None
        return data

    def recall(self, data: bytes | msgspec.Raw, what: str) -> T:
        """Return a value as it was when `round_trip` wrote it."""
        value = self.decode(data, what)
        if self._runs_code and not exact_form_in(recorded := msgspec.json.decode(data)):
            with suppress(Unstorable, TypeError):  # A class that has changed may have made what has no JSON.
                restore(value, msgspec.json.decode(self._plain(value)), recorded, self._read_field)
        return value

    def decode(self, data: bytes | msgspec.Raw, what: str, kind: str = "") -> T:
        """Return the value of JSON from outside. `kind` names a class, to choose a member of a union."""
        try:
            try:
                value = self._read_usual(data, kind)
            except (msgspec.ValidationError, Unstorable):
                if not (exact := exact_form_in(msgspec.json.decode(data))):
                    raise
                value = self._exact.from_data(exact[0], "$")
            return with_ordered_sets(value) if self._holds_sets else value
        except (msgspec.DecodeError, Unstorable, RecursionError) as error:
            raise InvalidValue(f"{what} does not fit its type: {error}") from None

    @cached_property
    def _exact(self) -> Shape:
        return ShapeMaker(self._errors, exact=True).shape_of(self._annotation)

    def _plain(self, value: T) -> bytes:
        return _encode_plain(value if isinstance(self._coder, Codec) else self._coder.to_data(value, "$"))

    def _read_field(self, annotation: Any, data: bytes) -> object:
        return Encoding(annotation, self._errors).recall(data, "a field")

    def _write_usual(self, value: T) -> tuple[bytes, T]:
        if isinstance(self._coder, Codec):
            data, copy = self._coder.round_trip(value)
            if self._equality_is_enough or hides_nothing(value):
                return data, copy
        else:
            data = _encode(self._coder.to_data(value, "$"))
            copy = self._read_usual(data)
        if not is_same(value, copy):
            raise Unstorable(describe_loss(value, copy))
        return data, copy

    def _read_usual(self, data: bytes | msgspec.Raw, kind: str = "") -> T:
        if isinstance(self._coder, Codec):
            return self._coder.decode(data)
        if isinstance(self._coder, Union):
            return cast(T, self._coder.from_data(msgspec.json.decode(data), "$", kind=kind))
        return cast(T, self._coder.from_data(msgspec.json.decode(data), "$"))

    def _write_exact(self, value: T, fault: Unstorable) -> tuple[bytes, T]:
        """`fault` is why the value has no usual JSON."""
        exact = _encode(self._exact.to_data(value, "$"))
        copy = self._exact.from_data(msgspec.json.decode(exact), "$")
        if not is_same(value, copy):
            raise Unstorable(describe_loss(value, copy))
        with suppress(Unstorable):  # The fault may have been numpy's scalars, which the copy is rid of.
            return self._write_usual(copy)
        for data in (b'["$exact",%b]' % exact, b'{"$exact":%b}' % exact):
            try:
                self._read_usual(data)
            except (msgspec.ValidationError, Unstorable):
                return data, copy
        raise fault


def exact_form_in(data: object) -> list[object]:
    """Return what some JSON data wraps as an exact form, in a list that is empty if it is no such wrapper."""
    match data:
        case ["$exact", exact] | {"$exact": exact}:
            return [exact]
    return []


def cannot_store(error: Exception, what: str) -> InvalidValue:
    """Return the error to raise for a value that could not be encoded."""
    if isinstance(error, TooLarge):
        return InvalidValue(f"{what} {error.excess}")
    reason = TOO_DEEP if isinstance(error, RecursionError) else str(error)
    fix = next((fix for start, fix in _FIXES.items() if reason.startswith(start)), "")
    return InvalidValue(f"{what} cannot be stored: {reason}{fix}")
