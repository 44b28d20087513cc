"""What goes into a call and what comes out, read from a function's annotations."""

import inspect
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import msgspec

from flowkit.definition.captures import plain_function
from flowkit.definition.defaults import given_arguments, given_data
from flowkit.definition.identity import (
    class_name,
    complete_material,
    digest,
    first_release_material,
    material_of,
    material_of_arguments,
)
from flowkit.definition.methods import signature_of_function
from flowkit.definition.references import REFERENCE_REPR, Known, NodeBase, Reference, Template, freeze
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
    def material(self) -> object:
        """What the types add to a key."""
        return [[name, codec.signature] for name, codec in sorted(self._codecs.items())]

    @cached_property
    def with_records(self) -> frozenset[str]:
        """The parameters whose types have fields anywhere within them."""
        return frozenset(name for name, codec in self._codecs.items() if "'record'" in repr(codec.signature))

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
        bound.apply_defaults()
        return {name: self._planned_argument(name, value) for name, value in bound.arguments.items()}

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

    def digest(self, arguments: Mapping[str, Known]) -> str:
        """Return a digest of a step's input, in which the order of a dict's keys plays no part.

        It is made from the JSON, which is far quicker than `digest_of` for a large value.
        """
        return digest(*[(name, self._comparable(name, arguments[name])) for name in sorted(arguments)])

    def _comparable(self, name: str, known: Known) -> object:
        if type(known.value) in IMMUTABLE:
            return msgspec.Raw(known.data)
        if self._codecs[name].encoding.has_loose_json:
            return complete_material(known)
        return msgspec.Raw(msgspec.json.encode(msgspec.json.decode(known.data), order="sorted"))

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
        for name, parameter in parameters.items():
            if name in given:
                read = self._codecs[name].recall if is_recorded else self._codecs[name].decode
                arguments[name] = read(given[name], self._labels[name])
            elif parameter.default is not _Parameter.empty:
                arguments[name] = parameter.default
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

    def _planned_argument(self, name: str, value: object) -> object:
        if type(value) is Reference:
            return value
        try:
            known = self._known(name, value)
        except InvalidValue as error:
            if not _is_too_large(value) and isinstance(frozen := freeze(value), Template):
                return frozen
            raise PlanError("invalid_payload", str(error), caller_site()) from None
        if _REFERENCE_REPR in known.data:
            freeze(value)  # This raises if the value holds text that was made from a reference.
        return known

    def _known(self, name: str, value: object, max_depth: int = MAX_DEPTH) -> Known:
        return Known(*self._codecs[name].encoding.round_trip(value, self._labels[name], max_depth))


def _is_too_large(value: object) -> bool:
    try:
        check_size(value, VALUE_LIMIT)
    except Unstorable as error:
        return isinstance(error, TooLarge)
    return False


def digest_of(arguments: Mapping[str, Known]) -> str:
    """Return a digest of a call's input. The order within dicts and sets makes no difference to it."""
    return digest(material_of_arguments(arguments, complete_material), size=16)


def first_release_digest_of(arguments: Mapping[str, Known]) -> str:
    """Return the digest that 0.1.0 gave an input. Other inputs may share it."""
    return digest(material_of({name: known.value for name, known in arguments.items()}, class_name), size=16)


def is_same_to_first_release(one: Mapping[str, Known], other: Mapping[str, Known]) -> bool:
    """Whether two inputs differ at most in what 0.1.0 did not store."""
    return material_of_arguments(one, first_release_material) == material_of_arguments(
        other, first_release_material
    )


def given_digest(contract: Contract, arguments: Mapping[str, Known]) -> str:
    """Return a digest of an input without whatever has its default, or nothing if it has no such parts."""
    given = given_arguments(contract.signature, arguments)
    records: dict[str, object] = {}
    for name in contract.with_records.intersection(given):
        # What holds itself, or is stored as only its annotation knows, counts whole.
        with suppress(RecursionError, Unstorable):
            if type(given[name].value) not in IMMUTABLE:
                records[name] = given_data(given[name].value)
                del given[name]
    if not records:
        return "" if len(given) == len(arguments) else contract.digest(given)
    return digest(contract.digest(given), msgspec.Raw(msgspec.json.encode(records, order="sorted")))
