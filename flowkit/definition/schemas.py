"""A declaration's input, result and declared errors as JSON Schema, for catalogs. No key depends on it."""

import inspect
import re
from contextlib import suppress
from typing import Any

import msgspec

from flowkit.definition.contract import Contract
from flowkit.definition.defaults import VARIES, defaults_of
from flowkit.definition.entry_forms import default_entry
from flowkit.values.classes import name_of
from flowkit.values.error_classes import ErrorClasses, attribute_types
from flowkit.values.forms import constraints_of, form_of, recurs, schema_from

Schema = dict[str, Any]

_LENGTHS = {"array": "Items", "object": "Properties"}


def schema_of(contract: Contract, raises: ErrorClasses | None) -> Schema:
    """Return the `input`, `result` and `errors` of a declaration. Each schema stands alone."""
    parameters = contract.signature.parameters
    types = {name: contract.annotation_of(name) for name in parameters}
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    required = [name for name in parameters if name not in defaults]
    result = _Document()
    return {
        "input": _object(types, defaults) | {"required": required, "additionalProperties": False},
        "result": result.finished(result.describe(contract.result.annotation)),
        "errors": None if raises is None else [_error(kind) for kind in raises],
    }


def _error(kind: type) -> Schema:
    types = {name: hint for name, hint in attribute_types(kind).items() if not name.startswith("_")}
    return {
        "name": kind.__name__,
        "class": name_of(kind),
        "description": _docstring_of(kind),
        "attributes": _object(types, {}),
    }


def _object(types: dict[str, Any], defaults: dict[str, Any]) -> Schema:
    document = _Document()
    properties = {
        name: document.describe(hint) | default_entry(defaults.get(name, VARIES))
        for name, hint in types.items()
    }
    return document.finished({"type": "object", "properties": properties})


class _Document:
    """One schema. Records go in its `$defs`, so that one may hold itself, and each is described once."""

    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._names: dict[tuple[object, str], str] = {}

    def finished(self, root: Schema) -> Schema:
        return root | {"$defs": self._definitions} if self._definitions else root

    def describe(self, annotation: Any, enclosing: tuple[Any, ...] = ()) -> Schema:
        """Describe a type. Where its JSON is known only to its own code, allow anything."""
        if recurs(annotation, enclosing):
            return {}
        try:
            schema = self._unconstrained(annotation, (*enclosing, annotation))
        except (NameError, TypeError):  # An error's attribute may be of any type.
            return {}
        for note in constraints_of(annotation):
            schema = schema | _keywords_of(note, schema)
        return schema

    def _unconstrained(self, annotation: Any, enclosing: tuple[Any, ...]) -> Schema:
        kind, subject, parts = form_of(annotation)
        if kind in ("record", "model"):
            return self._reference(subject, parts, is_model=kind == "model")
        inner = {name: self.describe(part, enclosing) for name, part in parts.items()}
        match kind:
            case "leaf":
                return msgspec.json.schema(subject)
            case "path":
                return {"type": "string"}
            case "union":
                return {"anyOf": list(inner.values())}
            case "dict":
                return {"type": "object", "additionalProperties": inner["value"]}
            case "fixed":
                return _tuple_of(list(inner.values()), len(inner))
            case _:
                return schema_from(kind, subject, inner, in_model=False)

    def _reference(self, kind: Any, parts: dict[str, Any], *, is_model: bool) -> Schema:
        key = kind, repr(parts)  # A generic record has a definition for each list of its arguments.
        if key not in self._names:
            name = stem = re.sub(r"\W", "_", kind.__name__)
            while name in self._definitions:
                name = f"{stem}_{len(self._definitions)}" if name == stem else f"{name}_"
            self._names[key], self._definitions[name] = name, {}
            self._definitions[name] = self._model(kind, name) if is_model else self._record(kind, parts)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _record(self, kind: Any, parts: dict[str, Any]) -> Schema:
        defaults = defaults_of(kind)
        fields = {
            name: self.describe(part) | default_entry(defaults.get(name, VARIES))
            for name, part in parts.items()
        }
        schema = schema_from("record", kind, fields, in_model=False)
        config = getattr(kind, "__struct_config__", None)
        tag = [] if config is None or config.tag is None else [{"enum": [config.tag]}]
        if schema["type"] == "array":
            schema = _tuple_of([*tag, *fields.values()], len(tag) + len(fields.keys() - defaults.keys()))
        elif tag and config:
            schema["properties"] = {config.tag_field: tag[0], **schema["properties"]}
            schema["required"] = [config.tag_field, *schema["required"]]
        return schema | {"description": text} if (text := _docstring_of(kind)) else schema

    def _model(self, kind: Any, name: str) -> Schema:
        with suppress(Exception):  # Pydantic has no schema for some of the types that it stores.
            schema: Schema = kind.model_json_schema(ref_template=f"#/$defs/{name}.{{model}}")
            self._definitions |= {f"{name}.{inner}": each for inner, each in schema.pop("$defs", {}).items()}
            return schema
        return {}


def _tuple_of(items: list[Schema], fewest: int) -> Schema:
    described = {"prefixItems": items} if items else {}
    return {"type": "array", **described, "minItems": fewest, "maxItems": len(items)}


def _keywords_of(note: msgspec.Meta, schema: Schema) -> Schema:
    counted = _LENGTHS.get(schema.get("type", ""), "Length")
    keywords = {
        "title": note.title,
        "description": note.description,
        "examples": note.examples,
        "minimum": note.ge,
        "exclusiveMinimum": note.gt,
        "maximum": note.le,
        "exclusiveMaximum": note.lt,
        "multipleOf": note.multiple_of,
        "pattern": note.pattern,
        f"min{counted}": note.min_length,
        f"max{counted}": note.max_length,
    }
    stated = {keyword: value for keyword, value in keywords.items() if value is not None}
    return stated | (note.extra_json_schema or {})


def _docstring_of(kind: type) -> str:
    """A dataclass or a named tuple that has no docstring is given its signature as one."""
    text = vars(kind).get("__doc__") or ""
    return "" if text.startswith(f"{kind.__name__}(") else inspect.cleandoc(text)
