"""What goes into a call and what comes out, read from a function's annotations."""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from flowkit.definition.captures import plain_function
from flowkit.definition.defaults import is_default, records_in_unions, records_within
from flowkit.definition.fingerprints import Fingerprint, Note, Notes, ValueDescriber, unrecorded
from flowkit.definition.growing import FEWEST_ITEMS, GrowingLists, Growth, is_plain_list
from flowkit.definition.identity import (
    class_name,
    complete_material,
    digest,
)
from flowkit.definition.methods import signature_of_function
from flowkit.definition.references import REFERENCE_REPR, Known, NodeBase, Reference, Template, freeze
from flowkit.definition.runtime import step_in_progress
from flowkit.errors import DeclarationError, InvalidValue, PlanError
from flowkit.sites import caller_site
from flowkit.values.codec import RECORDED_DEPTH, ValueCodec
from flowkit.values.copies import IMMUTABLE
from flowkit.values.encoding import VALUE_LIMIT
from journal import Unstorable
from journal.core.sizes import MAX_DEPTH, TooLarge, check_size

_Parameter = inspect.Parameter
_REFERENCE_REPR = REFERENCE_REPR.encode()
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Contract:
    """The types of a call. They may name classes that are defined later, so they are read on first use."""

    is_named_after_function = False
    takes_plain_values = False
    """True of the waits, to which a `StrEnum` that names a signal is only its text."""

    def __init__(
        self, name: str, signature: inspect.Signature, hints: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.name = name
        self.signature = signature
        self._hints = hints
        kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
        if {_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD} & set(kinds.values()):
            raise DeclarationError(
                f"{name} takes *args or **kwargs, which have no names to store: take a list or a dict"
            )
        self._positional = [name for name, kind in kinds.items() if kind is not _Parameter.KEYWORD_ONLY]
        self._defaults = {
            name: each.default
            for name, each in signature.parameters.items()
            if each.default is not each.empty
        }
        self._labels = {parameter: f"the argument {parameter} of {name}" for parameter in kinds}

    @classmethod
    def of_function(cls, name: str, function: Callable[..., Any], local_names: Mapping[str, Any]) -> Self:
        def hints() -> dict[str, Any]:
            found = typing.get_type_hints(
                plain_function(function), localns=dict(local_names), include_extras=True
            )
            returned = typing.get_origin(found.get("return")) or found.get("return")
            if isinstance(returned, type) and issubclass(returned, NodeBase):  # `Node[T]` gives a `T`.
                found["return"] = next(iter(typing.get_args(found["return"])), Any)
            return found

        signature = signature_of_function(function)
        if isinstance(function, partial):  # What it has bound is no argument, and need not be storable.
            unbound = [each for name, each in signature.parameters.items() if name not in function.keywords]
            signature = signature.replace(parameters=unbound)
        return cls(name, signature, hints)

    @classmethod
    def of_fields(cls, name: str, fields: Mapping[str, Any], result: Any) -> Self:
        parameters = [_Parameter(field, _Parameter.POSITIONAL_OR_KEYWORD) for field in fields]
        return cls(name, inspect.Signature(parameters), lambda: {**fields, "return": result})

    @cached_property
    def _codecs(self) -> dict[str, ValueCodec[Any]]:
        codecs: dict[str, ValueCodec[Any]] = {}
        what = "an annotation"
        try:
            hints = self._hints()
            for name in (*self.signature.parameters, "return"):
                what = "the result" if name == "return" else f"the parameter {name}"
                hint = hints.get(name, Any)
                codecs[name] = ValueCodec(None if hint is typing.NoReturn or hint is typing.Never else hint)
        except DeclarationError:
            raise
        except (TypeError, NameError) as error:
            raise DeclarationError(f"{what} of {self.name} cannot be stored: {error}") from error
        return codecs

    @cached_property
    def result(self) -> ValueCodec[Any]:
        return self._codecs["return"]

    @property
    def material(self) -> list[Any]:
        """What the types add to a key."""
        return [[name, codec.signature] for name, codec in sorted(self._codecs.items())]

    @cached_property
    def _records(self) -> dict[str, Collection[type]]:
        """For each parameter that has records in it, the classes that its annotation leaves no doubt of."""
        within = {name: records_within(self.annotation_of(name)) for name in self._labels}
        return {
            name: {*kinds} - records_in_unions(self.annotation_of(name))
            for name, kinds in within.items()
            if kinds
        }

    def codec_of(self, parameter: str) -> ValueCodec[Any]:
        return self._codecs[parameter]

    def annotation_of(self, parameter: str) -> Any:
        return self._codecs[parameter].annotation

    def check_now_if_possible(self) -> None:
        """Refuse types that cannot be stored, unless they name a class that is not defined yet."""
        try:
            _ = self._codecs
        except DeclarationError as error:
            if not isinstance(error.__cause__, NameError):
                raise

    def bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name: each `Known`, unless it holds a reference."""
        if not named and len(positional) == len(self._positional) == len(self._labels):  # The usual call.
            return dict(zip(self._labels, map(self._planned_argument, self._labels, positional), strict=True))
        try:
            bound = self.signature.bind(*positional, **named)
        except TypeError as error:
            raise PlanError("invalid_payload", f"{self.name}: {error}", caller_site()) from None
        given = bound.arguments
        return {
            name: self._planned_argument(name, given[name]) if name in given else self._planned_default(name)
            for name in self._labels
        }

    def store(self, arguments: Mapping[str, Any], max_depth: int = MAX_DEPTH) -> dict[str, Known]:
        """Return real arguments as they will be stored and read back."""
        return {
            name: value if type(value) is Known else self._known(name, value, max_depth)
            for name, value in arguments.items()
        }

    def encode(self, arguments: Mapping[str, Known]) -> bytes:
        """Return arguments as one JSON object."""
        members = {name: msgspec.Raw(known.data) for name, known in arguments.items()}
        size = sum(map(len, members.values()))
        if size <= VALUE_LIMIT.most:
            data = msgspec.json.encode(members)
            if (size := len(data)) <= VALUE_LIMIT.most:
                return data
        raise InvalidValue(f"the input of {self.name} {VALUE_LIMIT.excess(size)}")

    def fingerprint(self, arguments: Mapping[str, Known], recorded: Notes) -> Fingerprint:
        """Return the digest of a call's input, in which the order of a dict's keys plays no part."""
        return Fingerprint(partial(self.describe, arguments, class_name), recorded)

    def notes_on(self, arguments: Mapping[str, Known]) -> tuple[Note, ...]:
        """Return the notes of a call's fingerprint, which most calls can tell are none."""
        may_have_any = self._defaults or self._records
        return unrecorded(self.fingerprint(arguments, {}).notes, {}) if may_have_any else ()

    def describe(
        self, arguments: Mapping[str, Any], other: Callable[[Any], object], describer: ValueDescriber
    ) -> object:
        """Return what a `fingerprint` is the digest of. `other` describes the references in a plan's call."""
        digests = {name: self._digest_of(name, each, other, describer) for name, each in arguments.items()}
        if not self._defaults:
            return sorted(digests.items())
        known = {name: each for name in self._defaults if type(each := arguments.get(name)) is Known}
        omitted = [name for name, each in known.items() if each.is_default]
        optional = [name for name, each in known.items() if is_default(each.value, self._defaults[name])]
        return describer.fields(f"{self.name}()", digests, omitted, (*omitted, *optional))

    def _digest_of(
        self, name: str, argument: Any, other: Callable[[Any], object], describer: ValueDescriber
    ) -> str:
        growth: Growth | None = argument.growth if type(argument) is Known else None
        if growth and name not in self._records:
            return growth.digest_of_json()
        if growth and describer.is_plain and not IMMUTABLE.issuperset(map(type, argument.value)):
            with suppress(RecursionError, Unstorable):
                return growth.digest_of_records(describer, self._records[name])
        return digest(self._described(name, argument, other, describer))

    def _described(
        self, name: str, argument: Any, other: Callable[[Any], object], describer: ValueDescriber
    ) -> object:
        if type(argument) is not Known:
            return describer.planned(argument, other)
        if type(argument.value) in IMMUTABLE:
            return msgspec.Raw(argument.data)
        if name in self._records:
            # What holds itself, or is stored as only its annotation knows, goes by its JSON.
            with suppress(RecursionError, Unstorable):
                return describer.stored(argument, self._records[name])
        if self._codecs[name].encoding.has_loose_json:
            return complete_material(argument)
        return msgspec.Raw(msgspec.json.encode(msgspec.json.decode(argument.data), order="sorted"))

    def decode(self, data: bytes | msgspec.Raw, *, is_recorded: bool = True) -> dict[str, Known]:
        """Return the arguments in a JSON object, with defaults for those that it leaves out."""
        try:
            given = _decode_object(data)
        except msgspec.DecodeError as error:
            raise InvalidValue(
                f"the input of {self.name} must be a JSON object of its arguments: {error}"
            ) from None
        parameters = self.signature.parameters
        if unknown := given.keys() - parameters.keys():
            takes = ", ".join(parameters) or "none"
            raise InvalidValue(f"{self.name} has no parameter {min(unknown)!r}: it takes {takes}")
        arguments: dict[str, Any] = {}
        for name in parameters:
            if name in given:
                read = self._codecs[name].recall if is_recorded else self._codecs[name].decode
                arguments[name] = read(given[name], self._labels[name])
            elif name in self._defaults:
                arguments[name] = replace(self._known(name, self._defaults[name]), is_default=True)
            else:
                raise InvalidValue(f"{self._labels[name]} is missing")
        return self.store(arguments, RECORDED_DEPTH)

    def fresh(self, arguments: Mapping[str, Known]) -> dict[str, Any]:
        """Return copies of the arguments that nobody else holds."""
        return {
            name: known.value
            if type(known.value) in IMMUTABLE
            else self._codecs[name].recall(known.data, name)
            for name, known in arguments.items()
        }

    def invoke(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        """Call a function that takes these parameters, by position where it can."""
        named = {**values}
        positional = [*map(named.pop, self._positional)]
        return function(*positional, **named)

    def check_fit(self, function: Callable[..., Any], what: str) -> None:
        """Refuse a function to which `invoke` could not pass these parameters, or would pass them crossed."""
        try:
            signature = signature_of_function(function)
        except ValueError:  # Some built-in functions have none.
            return
        names = self.signature.parameters
        try:
            given = self.invoke(signature.bind, {name: name for name in names}).arguments
            fits = all(passed == name for name, passed in given.items() if name in names)
        except TypeError:
            fits = False
        if not fits:
            raise DeclarationError(
                f"{what} of {self.name} takes ({', '.join(signature.parameters)}), "
                f"and must take ({', '.join(names)})"
            )

    def _planned_default(self, name: str) -> object:
        planned = self._planned_argument(name, self._defaults[name])
        return replace(planned, is_default=True) if type(planned) is Known else planned

    def _planned_argument(self, name: str, value: object) -> object:
        if type(value) is Reference:
            return value
        try:
            is_long = type(value) is list and len(value) >= FEWEST_ITEMS
            known = (self._known_list(name, value) if is_long else None) or self._known(name, value)
        except InvalidValue as error:
            if not _is_too_large(value) and isinstance(frozen := freeze(value), Template):
                return frozen
            raise PlanError("invalid_payload", str(error), caller_site()) from None
        if not known.growth and _REFERENCE_REPR in known.data:
            freeze(value)  # This raises if the value holds text that was made from a reference.
        return known

    def _known_list(self, name: str, items: Any) -> Known | None:
        lists: GrowingLists | None = getattr(step_in_progress.get(), "growing_lists", None)
        codec = self._codecs[name]
        if lists is None or codec.encoding.has_loose_json or not is_plain_list(codec.annotation):
            return None
        return lists.store(codec, items, partial(self._known, name))

    def _known(self, name: str, value: object, max_depth: int = MAX_DEPTH) -> Known:
        encoding = self._codecs[name].encoding
        data, value = encoding.round_trip(value, self._labels[name], max_depth)
        if data[2:8] != b"$exact" or b'"$codec"' in data:
            return Known(data, value)
        plain = encoding.plain_value(value)
        if self.takes_plain_values:
            return Known(*encoding.round_trip(plain, self._labels[name], max_depth))
        return Known(data, value, plain)


def _is_too_large(value: object) -> bool:
    try:
        check_size(value, VALUE_LIMIT)
    except Unstorable as error:
        return isinstance(error, TooLarge)
    return False
