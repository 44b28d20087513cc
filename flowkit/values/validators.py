"""Reading a recorded pydantic model as it was, whatever its validators would say of it today.

A model's schema holds its types, and its checks: the author's validators, and those of pydantic's that look
at the clock or the disk. A record that no longer fits the types is refused. If only the checks refuse it or
change it, it is read again by a copy of the schema in which they cannot. A reading counts only if its JSON
is the recorded one, since a validator may be all that understands what a serializer wrote.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, cast, get_args, get_type_hints

import msgspec

from flowkit.values.copies import copy_of
from flowkit.values.differences import FIELDS_SET
from flowkit.values.forms import is_alias, is_model, stored_fields
from flowkit.values.iterables import list_iterables
from flowkit.values.ordered_sets import with_ordered_sets
from flowkit.values.restoring import record_from_state, run_preserving_fields
from flowkit.values.shape_base import at_path
from journal import Unstorable

_Node = dict[str, Any]

_FUNCTIONS = ("function-before", "function-after", "function-wrap")
_CHECKS_OF_PYDANTIC = ("PathType.", "apply_known_metadata.", "make_generic_v1_", "make_v1_generic_")
"""How their qualified names begin. The second are predicates, and the last two wrap validators of v1."""


def dump(model: Any, path: str) -> bytes:
    """Return a model's JSON, with every field."""
    try:
        text = model.model_dump_json(by_alias=True, round_trip=True, warnings=False)
        return bytes(msgspec.json.decode(text, type=msgspec.Raw))  # A model may be set to write a bare NaN.
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise at_path(error, path) from None


class ModelReader:
    """Reads the JSON of one class of models."""

    def __init__(self, kind: Any) -> None:
        self._class = kind

    @cached_property
    def has_iterables(self) -> bool:
        return any(node["type"] == "generator" for node in self._nodes)

    @cached_property
    def may_write_other_json(self) -> bool:
        """Whether a serializer or an alias, at any depth, may make it write what it would not read."""
        return any(
            "serialization" in node
            or node.get("serialization_exclude_if")
            or node.get("serialization_alias") != node.get("validation_alias")
            for node in self._nodes
        )

    def validate(self, data: bytes, path: str) -> Any:
        """Read JSON from outside."""
        return self._read(self._class.model_validate_json, data, path)

    def recall(self, data: bytes, path: str) -> Any:
        """Read JSON that `dump` wrote."""
        if not self._has_checks:
            return self.validate(data, path)
        try:
            model = self.validate(data, path)
            if dump(model, path) == data:
                return model
            if _agrees(*map(msgspec.json.decode, (dump(with_ordered_sets(model), path), data))):
                return model
        except Unstorable:
            if (model := self._unchecked(data, path, is_last_resort=True)) is None:
                raise
            return model
        unchecked = self._unchecked(data, path, is_last_resort=False)
        return model if unchecked is None else unchecked

    def _unchecked(self, data: bytes, path: str, *, is_last_resort: bool) -> Any:
        """Read a recorded model without its checks, or return `None` if that does not give what was recorded.

        A validator that takes raw input may bring old records up to date. So it is left out only if the class
        still has every recorded field, or if nothing else reads the record.
        """
        recorded = msgspec.json.decode(data)
        for validator, may_drop in zip(self._validators, (True, is_last_resort), strict=True):
            with suppress(Unstorable):
                model = self._read(validator.validate_json, data, path)
                now = msgspec.json.decode(dump(model, path))
                if _agrees(now, recorded, may_drop=may_drop, may_reorder=True):
                    return model
        return None

    def _read(self, validate: Callable[[bytes], Any], data: bytes, path: str) -> Any:
        try:
            model = validate(data)
        except RecursionError:
            raise
        except Exception as error:
            if not isinstance(error, sys.modules["pydantic_core"].ValidationError):
                name = self._class.__name__  # A validator may expect raw input or a context.
                raise Unstorable(f"validating a {name} raised {error!r} - at `{path}`") from None
            first = cast(Any, error).errors()[0]
            place = "".join(f".{step}" for step in first["loc"])
            raise Unstorable(f"{first['msg']} - at `{path}{place}`") from None
        if self.has_iterables:
            list_iterables(model)
        return model

    @cached_property
    def _schema(self) -> _Node:
        with suppress(AttributeError, sys.modules["pydantic"].PydanticUserError):
            self._class.model_rebuild(raise_errors=False)  # The SDKs put that off until a model is used.
            return dict(self._class.__pydantic_core_schema__)
        return {"type": "any"}  # It is `BaseModel` itself, or names a class that is not defined.

    @cached_property
    def _nodes(self) -> list[_Node]:
        nodes: list[_Node] = []
        _rewritten(self._schema, lambda node: nodes.append(node) or node)  # type: ignore[func-returns-value]
        return nodes

    @cached_property
    def _authors_functions(self) -> list[object]:
        classes = {
            node["cls"]
            for node in self._nodes
            if node["type"] in ("model", "dataclass", "typed-dict") and "cls" in node
        }
        return [function for kind in classes for function in _validators_of(kind)]

    @cached_property
    def _has_checks(self) -> bool:
        return any(self._is_check(node) or "now_op" in node or _has_constructor(node) for node in self._nodes)

    def _is_check(self, node: _Node) -> bool:
        """Return whether a schema's node is a validator, and not a conversion such as text to a path."""
        if node["type"] not in _FUNCTIONS:
            return False
        function = node["function"]["function"]
        is_pydantics = getattr(function, "__qualname__", "").startswith(_CHECKS_OF_PYDANTIC)
        return is_pydantics or function in self._authors_functions

    @cached_property
    def _validators(self) -> list[Any]:
        """Two validators without the model's checks.

        Only the first lets the author's code change raw input.
        """
        make = sys.modules["pydantic_core"].SchemaValidator
        return [make(_rewritten(self._schema, partial(self._disarmed, each))) for each in (True, False)]

    def _disarmed(self, may_convert: bool, node: _Node) -> _Node:
        node.pop("now_op", None)
        if self._is_check(node):
            stand_in: dict[str, Any] = {
                "function-before": _before,
                "function-after": _after,
                "function-wrap": _wrap,
            }
            function = partial(stand_in[node["type"]], node["function"]["function"], may_convert)
            return node | {"function": node["function"] | {"function": function}}
        if node["type"] not in ("model", "dataclass"):
            return node
        # For the real class, pydantic would use the validator that it has already built.
        left_out = ("ref", "post_init", "custom_init", "slots", "generic_origin")
        inner = {key: part for key, part in node.items() if key not in left_out} | {"cls": _State}
        schemas = sys.modules["pydantic_core"].core_schema
        return dict(
            schemas.no_info_after_validator_function(partial(_made, node), inner, ref=node.get("ref"))
        )


@lru_cache(maxsize=1024)
def reader_of(kind: Any) -> ModelReader:
    return ModelReader(kind)


class _State:
    """Takes the attributes that pydantic would give to a model or a dataclass."""


def _has_constructor(node: _Node) -> bool:
    return bool(node.get("post_init") or node.get("custom_init"))


def _made(node: _Node, state: _State) -> object:
    made = record_from_state(node["cls"], vars(state))
    if node.get("custom_init"):
        _run_on(made, lambda: made.__init__(**dict(made)))
    elif node.get("post_init"):
        _run_on(made, partial(made.model_post_init, None) if is_model(type(made)) else made.__post_init__)
    return made


def _run_on(value: Any, code: Callable[[], object]) -> None:
    """Run a validator on a record only for the private attributes that it sets. Skip any other value."""
    kind: Any = type(value)
    if is_model(kind):
        run_preserving_fields(
            value, (*value.model_fields_set & vars(value).keys(), FIELDS_SET, "__pydantic_extra__"), code
        )
    elif names := stored_fields(kind):
        run_preserving_fields(value, [name for name in names if hasattr(value, name)], code)


def _before(check: Callable[..., object], may_convert: bool, raw: object, *info: object) -> object:
    with suppress(Exception):
        return check(copy_of(raw), *info) if may_convert else raw
    return raw


def _after(check: Callable[..., object], _: bool, value: object, *info: object) -> object:
    _run_on(value, lambda: check(value, *info))
    return value


def _wrap(check: Callable[..., object], may_convert: bool, raw: object, inner: Any, *info: object) -> object:
    if may_convert:
        with suppress(Exception):
            return check(copy_of(raw), inner, *info)
    value = inner(raw)
    _run_on(value, lambda: check(copy_of(raw), lambda *_: value, *info))
    return value


def _rewritten(part: Any, change: Callable[[_Node], _Node]) -> Any:
    """Return a copy of a schema with each of its nodes changed, from the inside out."""
    if isinstance(part, list | tuple):
        return type(part)(_rewritten(each, change) for each in part)
    if not isinstance(part, dict):
        return part
    if not isinstance(part.get("type"), str):  # Fields by name, or the members of a union by tag.
        return {key: _rewritten(each, change) for key, each in part.items()}
    inner = [key for key in part if key.endswith(("schema", "choices", "fields", "definitions", "steps"))]
    return change(part | {key: _rewritten(part[key], change) for key in inner})


def _validators_of(kind: Any) -> Iterator[object]:
    """Yield the functions that a class has as validators, by decorator or by annotation."""
    if decorators := getattr(kind, "__pydantic_decorators__", None):
        groups = decorators.field_validators, decorators.model_validators
        yield from (each.func for group in groups for each in group.values())
    pending: list[Any] = list(kind.model_fields.values()) if is_model(kind) else []
    if not is_model(kind):
        with suppress(NameError):
            pending += get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True).values()
    seen = set()
    for hint in pending:
        if id(hint) in seen:
            continue
        seen.add(id(hint))
        pending += (*get_args(hint), *([hint.__value__] if is_alias(hint) else ()))
        if type(hint).__name__ == "FieldInfo":
            pending += (hint.annotation, *hint.metadata)
        elif type(hint).__module__ == "pydantic.functional_validators" and hasattr(hint, "func"):
            yield hint.func


def _agrees(now: object, recorded: object, *, may_drop: bool = True, may_reorder: bool = False) -> bool:
    """Whether JSON data says what was recorded. Its class may have gained fields, and perhaps lost some."""
    agrees = partial(_agrees, may_drop=may_drop, may_reorder=may_reorder)
    if now == recorded:
        return True
    if isinstance(now, dict) and isinstance(recorded, dict):
        return all(agrees(now[key], part) if key in now else may_drop for key, part in recorded.items())
    if isinstance(now, list) and isinstance(recorded, list) and len(now) == len(recorded):
        in_order = partial(sorted, key=msgspec.json.encode)  # The order of a set is the process's own.
        return all(map(agrees, now, recorded)) or (may_reorder and in_order(now) == in_order(recorded))
    return False
