"""Reading a recorded value as it was, whatever its `__post_init__` would say of it today.

That code may look at the clock, a file or a database. It still runs, since it may make attributes that are no
fields. But it cannot refuse a recorded value, or change its fields. `validators` does the same for pydantic.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cached_property
from traceback import walk_tb
from types import GenericAlias
from typing import Annotated, Any

import msgspec
from msgspec import Raw, ValidationError

from flowkit.values.copies import copy_of
from flowkit.values.differences import FIELDS_SET, assign
from flowkit.values.forms import Form, constraints_of, form_of, forms_within, is_model, required_keys
from journal.core.codec import Codec

_encode, _decode = msgspec.json.encode, msgspec.json.decode


def runs_code(form: Form) -> bool:
    """Whether reading a record or a model may run code of its author's."""
    hooks = ("__post_init__", "__pydantic_validator__")
    return form.kind in ("record", "model") and any(hasattr(form.subject, hook) for hook in hooks)


def run_preserving_fields(record: object, names: Iterable[str], code: Callable[[], object]) -> None:
    """Run an author's code on a record. Ignore its failure, and undo its changes to these attributes."""
    before = {name: copy_of(getattr(record, name)) for name in names}
    with suppress(Exception):
        code()
    for name, part in before.items():
        if not _is_unchanged(getattr(record, name, None), part):
            assign(record, name, part)


def _is_unchanged(now: Any, before: Any) -> bool:
    """Return whether a field still holds the same data.

    Its class may differ, as a tuple's does from a list's.
    """
    with suppress(TypeError, ValueError):
        return _encode(now) == _encode(before)
    with suppress(TypeError, ValueError, RuntimeError):  # An array compares item by item.
        return (now == before) is True
    return False


def record_from_state(kind: Any, state: dict[str, Any]) -> Any:
    """Make a record without validation. A field that its class has gained since gets its default."""
    if issubclass(kind, msgspec.Struct):
        made = _struct(kind, {name: state[name] for name in kind.__struct_fields__ if name in state})
    else:
        made = object.__new__(kind)
    if is_model(kind):
        empty = {"__pydantic_extra__": None, "__pydantic_private__": None}
        made.__setstate__({"__dict__": {}, FIELDS_SET: set(), **empty})
    for name, field in _declared_fields(kind).items():
        if name in state:
            assign(made, name, state[name])  # Here, so that they are in the order of their class.
        elif (default := _default_of(field)) is not MISSING:
            assign(made, name, default)
        elif field.init is not False:
            raise ValueError(f"Object missing required field `{name}`")
    for name, part in state.items():
        assign(made, name, part)
    return made


def reconstruct_record(kind: Any, recorded: dict[str, Any], constructor: str = "__post_init__") -> Any:
    """Make a dataclass or a Struct that has these fields, and whatever else its constructor gives it."""
    made = record_from_state(kind, recorded)
    if is_dataclass(kind):
        taken = [field.name for field in fields(kind) if field.init and constructor == "__init__"]
        arguments = {name: getattr(made, name) for name in taken}
        run_preserving_fields(made, recorded, lambda: getattr(made, constructor)(**arguments))
        if missing := [field.name for field in fields(kind) if not hasattr(made, field.name)]:
            raise ValueError(f"Object missing required field `{missing[0]}`")
    return made


def _declared_fields(kind: Any) -> dict[str, Any]:
    if is_model(kind):
        return dict(kind.model_fields)
    of_pydantic = getattr(kind, "__pydantic_fields__", {})
    return (
        {each.name: of_pydantic.get(each.name, each) for each in fields(kind)} if is_dataclass(kind) else {}
    )


def _default_of(field: Any) -> object:
    if hasattr(field, "is_required"):
        return MISSING if field.is_required() else field.get_default(call_default_factory=True)
    return field.default if field.default_factory is MISSING else field.default_factory()


def _struct(kind: Any, given: dict[str, Any]) -> Any:
    """Make a Struct, even if its `__post_init__` raises.

    msgspec always calls that, so after an error the instance is taken from its frame.
    """
    try:
        return kind(**(copy_of(given) if hasattr(kind, "__post_init__") else given))
    except Exception as error:
        for frame, _ in list(walk_tb(error.__traceback__))[1:2]:
            for held in frame.f_locals.values():
                for each in held[:1] if type(held) is tuple else (held,):  # A decorator takes `*args`.
                    if type(each) is kind:
                        return each
        raise


def recalling_codec(annotation: Any) -> Codec[Any]:
    """Return a codec for the recorded values of a type that msgspec stores alone."""
    codec = Codec(annotation)
    if any(
        form.kind == "record" and hasattr(form.subject, "__post_init__") for form in forms_within(annotation)
    ):
        codec.decode = _Reader(annotation, codec.decode).read  # type: ignore[assignment]
    return codec


class _Reader:
    """Leaves the reading to msgspec, and takes the JSON apart only where that gives another value."""

    def __init__(self, annotation: Any, decode: Callable[[bytes | Raw], Any]) -> None:
        self._decode = decode
        self._form = form_of(annotation)
        self._constraints = constraints_of(annotation)

    def read(self, data: bytes | Raw) -> Any:
        try:
            value = self._decode(data)
        except RecursionError:
            raise
        except Exception as error:
            with suppress(ValueError, TypeError, ValidationError):
                return self._read_parts(data)
            raise error if isinstance(error, msgspec.DecodeError) else ValidationError(repr(error)) from None
        with suppress(TypeError, ValueError):  # A `__post_init__` may have made what has no JSON.
            if _encode(value) == bytes(data):
                return value
        return self._read_parts(data)

    @cached_property
    def _readers(self) -> dict[str, Callable[[Any], Any]]:
        return {name: recalling_codec(part).decode for name, part in self._form.parts.items()}

    def _read_parts(self, data: bytes | Raw) -> Any:
        (kind, subject, parts), readers = self._form, self._readers
        match kind:
            case "union":
                return self._read_member(data)
            case "record" if issubclass(subject, tuple):
                items = _decode(data, type=list[Raw])
                return subject(*(read(item) for read, item in zip(readers.values(), items, strict=False)))
            case "record":
                recorded = {name: readers[name](part) for name, part in self._fields_in(data).items()}
                if not issubclass(subject, dict):
                    return reconstruct_record(subject, recorded)
                if required_keys(subject) <= recorded.keys():
                    return recorded
                raise ValidationError("Object missing a required field")
            case "dict":
                pairs = self._outline(data, GenericAlias(dict, (parts["key"], Raw))).items()
                return {key: readers["value"](item) for key, item in pairs}
            case "fixed":
                items = _decode(data, type=list[Raw])
                return tuple(read(item) for read, item in zip(readers.values(), items, strict=True))
        make = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}[kind]
        return make(map(readers["item"], self._outline(data, list[Raw])))

    def _outline(self, data: bytes | Raw, container: Any) -> Any:
        annotated: Any = Annotated
        return _decode(
            data, type=annotated[container, *self._constraints] if self._constraints else container
        )

    def _read_member(self, data: bytes | Raw) -> Any:
        """Read a union as the first member that fits. In msgspec an object or an array fits at most one."""
        if bytes(data)[:1] in b"{[":
            for read in self._readers.values():
                with suppress(ValidationError):
                    return read(data)
        return self._decode(data)

    def _fields_in(self, data: bytes | Raw) -> dict[str, Raw]:
        if issubclass(self._form.subject, msgspec.Struct):
            members = msgspec.structs.asdict(_decode(data, type=self._layout))
        else:
            members = _decode(data, type=dict[str, Raw])
        return {name: part for name, part in members.items() if name in self._readers and len(part)}

    @cached_property
    def _layout(self) -> Any:
        """A Struct that has the same JSON, and leaves its fields unread."""
        kind = self._form.subject
        options = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
        return msgspec.defstruct(
            kind.__name__,
            [(name, Raw, Raw()) for name in kind.__struct_fields__],
            rename=dict(zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True)),
            **{option: getattr(kind.__struct_config__, option) for option in options},
        )
