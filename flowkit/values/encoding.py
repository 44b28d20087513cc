"""Turning the values of one type into JSON and back, and refusing any that would not come back the same.

A value has its usual JSON wherever that loses nothing. Otherwise it has its exact form, which is wrapped
in whichever of `["$exact", data]` and `{"$exact": data}` is no usual JSON of its type. So neither is ever
taken for the other, and a release that knows only the first refuses the second. A type such as `Any` takes
both. Its last wrapper is `{"$exact": data, "$any": true}`, and data that looks like that is wrapped too.

A value may hold exceptions, and an exception holds values. So this module is told how exceptions are
stored, and both `failures` and `codec` build on it.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.classes import subclasses_of
from flowkit.values.copies import IMMUTABLE
from flowkit.values.details import details_of, with_details
from flowkit.values.differences import (
    count_lookalikes,
    describe_loss,
    differences,
    equality_decides,
    is_equal,
    is_same,
)
from flowkit.values.forms import form_of, forms_within, holds_errors, is_model, is_typed_dict, signature_of
from flowkit.values.iterables import list_iterables
from flowkit.values.models import Model, ModelJson, is_pydantic_type, refuse_unstorable_fields
from flowkit.values.ordered_sets import with_ordered_sets
from flowkit.values.restoring import recalling_codec, runs_code
from flowkit.values.sent_classes import records_in_unions, with_marks
from flowkit.values.shape_base import Shape
from flowkit.values.shapes import ShapeMaker, Union, is_native
from flowkit.values.subclasses import subclass_fault
from flowkit.values.validators import reader_of
from journal import Unstorable
from journal.core.codec import Codec
from journal.core.sizes import MAX_DEPTH, TOO_DEEP, SizeLimit, TooLarge, check_size
from projections.flows.events import Detail

T = TypeVar("T")

MAX_VALUE_BYTES = 64 << 20
VALUE_LIMIT = SizeLimit(MAX_VALUE_BYTES, "write it to a file and pass the path")

_FIXES = {
    "Expected `": ": make the value and its annotation agree",
    "Encoding objects": ": use plain data, or an annotated dataclass, Struct or pydantic model",
}
"""Advice to add to those of msgspec's messages that give none, by how they begin."""

_TAKEN_FOR_EXACT = '"$exact" marks a stored form: use another word'

_encode = msgspec.json.Encoder(enc_hook=ModelJson.with_unset).encode
_encode_plain = msgspec.json.Encoder(enc_hook=ModelJson.plain).encode


class Encoding(Generic[T]):
    """Stores the values of one annotation: with msgspec alone if it can, and otherwise through a shape."""

    def __init__(self, annotation: Any, errors: Shape) -> None:
        self.signature = signature_of(annotation)
        forms = list(forms_within(annotation))
        self._annotation, self._errors = annotation, errors
        self._holds_sets = any(form.kind in ("set", "frozenset") for form in forms)
        self._holds_any = any(form.kind == "any" for form in forms)
        self._runs_code = any(runs_code(form) or is_pydantic_type(form.subject) for form in forms)
        self._models = [form.subject for form in forms if form.kind == "model"]
        # pydantic puts the keys of a typed dict in the order of its class.
        self._may_reorder = bool(self._models) and any(is_typed_dict(form.subject) for form in forms)
        self.has_loose_json = self._holds_sets or holds_errors(self.signature)
        """Whether equal values may differ in their JSON: by the order of a set, or by a traceback."""
        self._coder: Codec[T] | Shape = (
            recalling_codec(annotation)
            if is_native(annotation)
            else ShapeMaker(errors, "usual").shape_of(annotation)
        )
        refuse_unstorable_fields(annotation)

    def round_trip(
        self, value: T, what: str, depth: int = MAX_DEPTH, limit: SizeLimit = VALUE_LIMIT
    ) -> tuple[bytes, T]:
        """Return a value's JSON and the value that is read back from it, or raise `InvalidValue`."""
        try:
            check_size(value, limit, depth)
            if self._models and self._holds_iterables:
                list_iterables(value)
                check_size(value, limit, depth)
            if self._holds_sets:  # So that the JSON is the same in every process.
                value = with_ordered_sets(value)
            try:
                data, copy = self._write_usual(value)
            except Unstorable:
                data, copy = self._write_exact(value)
            if self._holds_sets:
                copy = with_ordered_sets(copy)
        except (Unstorable, RecursionError) as error:
            raise cannot_store(error, what) from None
        if len(data) > limit.most:
            raise InvalidValue(f"{what} {limit.excess(len(data))}")
        return data, copy

    def json_to_send(self, value: T, what: str, depth: int = MAX_DEPTH) -> bytes:
        """Return JSON from which `decode`, with its validators, gives this very value."""
        data, copy = self.round_trip(value, what, depth)
        if not self._runs_code:
            return data
        with suppress(Exception):  # A `__post_init__` may raise anything.
            if is_same(copy, self.decode(data, what)):
                return data
        try:
            return self._wrapped(_encode(self._exact.to_data(copy, "$")), copy)
        except Unstorable as error:
            raise cannot_store(error, what) from None

    def plain_json(self, value: T, what: str, limit: SizeLimit) -> bytes:
        """Return JSON for a reader who may not know the type. It comes back equal, but no more than that."""
        data, copy = self.round_trip(value, what, limit=limit)
        if not self._runs_code and b'"$exact"' not in data and b'"$unset"' not in data:
            return data
        try:
            data = self._plain(copy)
            plain = with_details(_read(self._outside, data), details_of(copy))
            if _has_last_wrapper(plain):
                raise Unstorable(_TAKEN_FOR_EXACT)
            if not (is_equal(copy, plain) or holds_errors(self.signature)):
                fix = ", or send a dict if an alias or a serializer changes it" if self._models else ""
                raise Unstorable(describe_loss(copy, plain) + fix)
        except (msgspec.ValidationError, Unstorable) as error:
            raise cannot_store(error, what) from None
        return data

    def plain_value(self, value: T) -> T:
        """Return what a value's usual JSON gives back, if that is equal: the text of a `StrEnum`, say."""
        with suppress(msgspec.ValidationError, Unstorable, TypeError, ValueError):
            if is_equal(value, plain := _read(self._coder, self._plain(value))):
                return with_ordered_sets(plain) if self._holds_sets else plain
        return value

    def recall(self, data: bytes | msgspec.Raw, what: str) -> T:
        """Return a value as it was when `round_trip` wrote it."""
        return self._decode(self._coder, data, what)

    def decode(
        self, data: bytes | msgspec.Raw, what: str, kind: str = "", details: Sequence[Detail] = ()
    ) -> T:
        """Return the value of JSON from outside, given the name of its class and its details, if known."""
        return self._decode(self._outside, data, what, kind, details)

    def _decode(
        self,
        coder: Codec[T] | Shape,
        data: bytes | msgspec.Raw,
        what: str,
        kind: str = "",
        details: Sequence[Detail] = (),
    ) -> T:
        try:
            try:
                if kind or details:
                    value = self._read_sent(
                        (kind and self._shape_of_subclass(kind)) or coder, data, kind, details
                    )
                else:
                    value = _read(coder, data)
                exact = exact_form_in(value) if self._holds_any and _has_last_wrapper(value) else ()
            except (msgspec.ValidationError, Unstorable):
                if not (exact := exact_form_in(msgspec.json.decode(data))):
                    raise
            if exact:
                value = self._exact.from_data(exact[0], "$")
            if details:
                value = with_details(value, details, self._records_in_unions)
            return with_ordered_sets(value) if self._holds_sets else value
        except (msgspec.DecodeError, Unstorable, RecursionError) as error:
            raise InvalidValue(f"{what} does not fit its type: {error}") from None

    def _read_sent(
        self, coder: Codec[T] | Shape, data: bytes | msgspec.Raw, kind: str, details: Sequence[Detail]
    ) -> T:
        if isinstance(coder, Codec):  # Any union that msgspec reads is told apart by its JSON.
            return coder.decode(data)
        sent = [((), (kind,)), *((detail.steps, detail.classes) for detail in details)]
        records = [record for record in sent if not self._records_in_unions.isdisjoint(record[1])]
        plain = with_marks(msgspec.json.decode(data), records) if records else msgspec.json.decode(data)
        if isinstance(coder, Union):
            return cast(T, coder.from_data(plain, "$", kind=kind))
        return cast(T, coder.from_data(plain, "$"))

    @cached_property
    def _records_in_unions(self) -> frozenset[str]:
        return records_in_unions(self._annotation)

    def _shape_of_subclass(self, name: str) -> Shape | None:
        """Return what reads a class that was sent in place of its declared base, or raise `Unstorable`.

        As in an argument, only a model may be of a subclass.
        """
        if name in self._declared_records:
            return None
        for base in self._declared_records.values():
            if found := [kind for kind in subclasses_of(base) if kind.__name__ == name]:
                if is_model(base):
                    return Model(found[-1], is_recorded=False)
                raise Unstorable(subclass_fault(name, base))
        return None

    @cached_property
    def _declared_records(self) -> dict[str, type]:
        """The classes with fields that a whole value may be of, by name."""
        whole = form_of(self._annotation)
        forms = map(form_of, whole.parts.values()) if whole.kind == "union" else [whole]
        kinds = (form.subject for form in forms if form.kind in ("record", "model"))
        return {kind.__name__: kind for kind in kinds if not issubclass(kind, dict | tuple)}

    @cached_property
    def _holds_iterables(self) -> bool:
        return any(reader_of(kind).has_iterables for kind in self._models)

    @cached_property
    def _outside(self) -> Codec[T] | Shape:
        if isinstance(self._coder, Codec):
            return Codec(self._annotation)
        return ShapeMaker(self._errors, "outside").shape_of(self._annotation)

    @cached_property
    def _exact(self) -> Shape:
        return ShapeMaker(self._errors, "exact").shape_of(self._annotation)

    def _plain(self, value: T) -> bytes:
        return _encode_plain(value if isinstance(self._coder, Codec) else self._coder.to_data(value, "$"))

    def _write_usual(self, value: T) -> tuple[bytes, T]:
        lookalikes = 0 if type(value) in IMMUTABLE else count_lookalikes(value)
        if isinstance(self._coder, Codec):
            data, copy = self._coder.round_trip(value)
        else:
            data = (_encode if lookalikes is None else _encode_plain)(self._coder.to_data(value, "$"))
            copy = _read(self._coder, data)
        if self._holds_any and _has_last_wrapper(copy):
            raise Unstorable(_TAKEN_FOR_EXACT)
        is_enough = not self._may_reorder and equality_decides(lookalikes, copy)
        if is_enough and (isinstance(self._coder, Codec) or value == copy):  # A codec has compared them.
            return data, copy
        if any(differences(value, copy)):
            raise Unstorable(describe_loss(value, copy))
        return data, copy

    def _write_exact(self, value: T) -> tuple[bytes, T]:
        list_iterables(value)  # Of models that the annotation does not name.
        exact = _encode(self._exact.to_data(value, "$"))
        copy = self._exact.from_data(msgspec.json.decode(exact), "$")
        if not is_same(value, copy):
            raise Unstorable(describe_loss(value, copy))
        with suppress(Unstorable):  # The fault may have been numpy's scalars, which the copy is rid of.
            return self._write_usual(copy)
        return self._wrapped(exact, copy), copy

    def _wrapped(self, exact: bytes, value: T) -> bytes:
        for data in (b'["$exact",%b]' % exact, b'{"$exact":%b}' % exact):
            try:
                _read(self._coder, data)
            except (msgspec.ValidationError, Unstorable):
                return data
        data = b'{"$exact":%b,"$any":true}' % exact
        if not is_same(value, copy := self.recall(data, "it")):
            raise Unstorable(describe_loss(value, copy))
        return data


def _read(coder: Codec[T] | Shape, data: bytes | msgspec.Raw) -> T:
    if isinstance(coder, Codec):
        return coder.decode(data)
    return cast(T, coder.from_data(msgspec.json.decode(data), "$"))


def _has_last_wrapper(value: object) -> bool:
    return type(value) is dict and "$any" in value and "$exact" in value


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
