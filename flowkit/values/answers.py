"""What may be asked of a person, and what counts as an answer.

Each check takes plain JSON data and returns None, or one line that names the field at fault. Sizes
are checked first and stop at the first limit passed, so the checks that follow work on bounded data.
Bytes are those of compact UTF-8 JSON, quotes and escapes included, and every limit is inclusive.
"""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, get_args

from flowkit.values.canonical import canonical_json
from flowkit.values.numbers import is_count, is_finite
from journal.common.terminal import one_line
from projections.flows.events import QuestionKind

KINDS = get_args(QuestionKind)

DEFAULT_MAX_ATTEMPTS = 10
MAX_ATTEMPTS = 1000
MAX_NAME_BYTES = 1024
MAX_PROMPT_BYTES = 65_536
MAX_OPTIONS = 256
MAX_OPTION_BYTES = 4096
MAX_SCHEMA_DEPTH = 32
MAX_SUBSCHEMAS = 512
MAX_DEPTH = 64
MAX_VALUES = 10_000
MAX_BYTES = 262_144
MAX_STRING_BYTES = 131_072
MAX_KEY_BYTES = 4096
MAX_SHOWN_CHARS = 512
MAX_RETAINED_CHARS = 8192

_TYPES: dict[str, Callable[[Any], bool]] = {
    "object": lambda value: isinstance(value, dict),
    "array": lambda value: _is_array(value),
    "string": lambda value: isinstance(value, str),
    "number": is_finite,
    "integer": lambda value: is_finite(value) and value % 1 == 0,
    "boolean": lambda value: isinstance(value, bool),
    "null": lambda value: value is None,
}

_KEYWORDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"one of {', '.join(_TYPES)}", lambda value: isinstance(value, str) and value in _TYPES),
    "enum": ("an array that is not empty", lambda value: _is_array(value) and len(value) > 0),
    "properties": ("an object", _TYPES["object"]),
    "required": (
        "an array of distinct strings",
        lambda value: _is_array(value) and all(map(_TYPES["string"], value)) and len({*value}) == len(value),
    ),
    "items": ("an object", _TYPES["object"]),
    "nullable": ("true or false", _TYPES["boolean"]),
    "title": ("a string", _TYPES["string"]),
    "description": ("a string", _TYPES["string"]),
}


def request_fault(
    *,
    kind: str,
    prompt: str,
    name: str | None = None,
    options: Sequence[str] | None = None,
    schema: object = None,
    max_attempts: int = DEFAULT_MAX_ATTEMPTS,
    timeout_ms: float | None = None,
) -> str | None:
    """Say why a question cannot be asked."""
    if name is not None and (fault := _text_fault("name", name, MAX_NAME_BYTES)):
        return fault
    if name == "":
        return "name must not be empty"
    if not is_count(max_attempts, MAX_ATTEMPTS):
        return f"max_attempts must be a whole number from 1 to {MAX_ATTEMPTS}, not {max_attempts!r}"
    if timeout_ms is not None and not (is_finite(timeout_ms) and timeout_ms >= 0):
        return f"timeout must be finite and not negative, not {timeout_ms!r} ms"
    if schema is not None and kind != "json":
        return f"schema goes only with a json question, and this one is {kind!r}"
    return _text_fault("prompt", prompt, MAX_PROMPT_BYTES) or _question_fault(kind, options, schema)


def schema_fault(schema: object) -> str | None:
    """Say how a schema leaves the subset of JSON Schema that answers are checked against."""
    if fault := size_fault(schema, "schema"):
        return fault
    subschemas: list[tuple[Any, str, int]] = [(schema, "schema", 0)]
    for subschema, path, depth in subschemas:
        if len(subschemas) > MAX_SUBSCHEMAS:
            return f"schema has more than {MAX_SUBSCHEMAS} subschemas"
        if depth > MAX_SCHEMA_DEPTH:
            return f"schema is nested more than {MAX_SCHEMA_DEPTH} deep"
        if not isinstance(subschema, dict):
            return f"{path} must be an object, not {_shown(subschema)}"
        for keyword, value in subschema.items():
            if keyword not in _KEYWORDS:
                return f"{_member(path, keyword)} is not supported: the keywords are {', '.join(_KEYWORDS)}"
            expected, fits = _KEYWORDS[keyword]
            if not fits(value):
                return f"{path}.{keyword} must be {expected}, not {_shown(value)}"
        for key, child in subschema.get("properties", {}).items():
            subschemas.append((child, _member(f"{path}.properties", key), depth + 1))
        if "items" in subschema:
            subschemas.append((subschema["items"], f"{path}.items", depth + 1))
    return None


def size_fault(value: object, field: str = "answer") -> str | None:
    """Say why a value is not JSON data, or is too large to record."""
    values: list[tuple[Any, str, int]] = [(value, field, 0)]
    size = 0
    for part, path, depth in values:
        if depth > MAX_DEPTH:
            return f"{field} is nested more than {MAX_DEPTH} deep"
        if isinstance(part, dict | list | tuple):
            if len(values) + len(part) > MAX_VALUES:
                return f"{field} holds more than {MAX_VALUES} values"
            size += 1 + max(1, len(part))  # Brackets and commas.
        if isinstance(part, dict):
            for key, child in part.items():
                if fault := _text_fault(f"a key of {path}", key, MAX_KEY_BYTES):
                    return fault
                size += _size(key) + 1
                values.append((child, _member(path, key), depth + 1))
        elif _is_array(part):
            values += [(child, f"{path}[{i}]", depth + 1) for i, child in enumerate(part)]
        elif fault := _scalar_fault(path, part):
            return fault
        else:
            size += _size(part)
        if size > MAX_BYTES:
            return f"{field} is larger than {MAX_BYTES} bytes"
    return None


def answer_fault(
    value: object, *, kind: str, options: Sequence[str] | None = None, schema: object = None
) -> str | None:
    """Say why a value does not answer a question."""
    if fault := size_fault(value) or _question_fault(kind, options, schema):
        return fault
    schemas: dict[str, Any] = {
        "ask": {"type": "string"},
        "confirm": {"type": "boolean"},
        "select": {"enum": options},
        "json": schema or {},
    }
    return mismatch(value, schemas[kind], "answer")


def mismatch(value: object, schema: dict[str, Any], what: str) -> str | None:
    """Say how some JSON data fails to fit a schema that is known to be sound."""
    return next(_mismatches(value, schema, what, {}), None)


def summarize_rejections(reasons: list[str]) -> list[str]:
    """Return the first reasons, as many as fit in the record, then a count of those left out."""
    if sum(map(len, reasons)) <= MAX_RETAINED_CHARS:
        return list(reasons)
    room = MAX_RETAINED_CHARS - len(_omitted(len(reasons)))
    kept = 0
    while (room := room - len(reasons[kept])) >= 0:
        kept += 1
    return [*reasons[:kept], _omitted(len(reasons) - kept)]


def _omitted(count: int) -> str:
    return f"{count} more omitted"


def _question_fault(kind: str, options: Sequence[str] | None, schema: object) -> str | None:
    if kind not in KINDS:
        return f"kind must be one of {', '.join(KINDS)}, not {kind!r}"
    if kind == "json" and schema is not None:
        return schema_fault(schema)
    if kind != "select":
        return None
    if not isinstance(options, list | tuple) or not 1 <= len(options) <= MAX_OPTIONS:
        return f"options must be a list of 1 to {MAX_OPTIONS} strings"
    faults = (_text_fault(f"options[{i}]", option, MAX_OPTION_BYTES) for i, option in enumerate(options))
    return next(filter(None, faults), None)


def _mismatches(
    value: Any, schema: dict[str, Any], path: str, enums: dict[int, set[Hashable]]
) -> Iterator[str]:
    waived = value is None and schema.get("nullable")
    if "type" in schema and not waived and not _TYPES[schema["type"]](value):
        expected = "true or false" if schema["type"] == "boolean" else f"of type {schema['type']}"
        yield f"{path} must be {expected}, not {_shown(value)}"
    if "enum" in schema:
        # Built once for each subschema, so that a long array against a long enum stays linear.
        if id(schema) not in enums:
            enums[id(schema)] = set(map(_comparable, schema["enum"]))
        if _comparable(value) not in enums[id(schema)]:
            yield f"{path} must be one of {_shown(schema['enum'])}, not {_shown(value)}"
    if isinstance(value, dict):
        yield from (
            f"{_member(path, key)} is missing" for key in schema.get("required", ()) if key not in value
        )
        for key, subschema in schema.get("properties", {}).items():
            if key in value:
                yield from _mismatches(value[key], subschema, _member(path, key), enums)
    elif _is_array(value) and "items" in schema:
        for i, item in enumerate(value):
            yield from _mismatches(item, schema["items"], f"{path}[{i}]", enums)


def _comparable(value: Any) -> Hashable:
    """Return a value under JSON's equality, in which 1 is 1.0 but is not true."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(member)) for key, member in value.items())
    if _is_array(value):
        return tuple(map(_comparable, value))
    return (bool, value) if isinstance(value, bool) else value


def _scalar_fault(path: str, value: object) -> str | None:
    if isinstance(value, str):
        return _text_fault(path, value, MAX_STRING_BYTES)
    if value is None or isinstance(value, bool) or is_finite(value):
        return None
    if isinstance(value, int | float):
        return f"{path} must be a finite number"
    return f"{path} must be JSON data, not {type(value).__name__}"


def _text_fault(field: str, text: object, limit: int) -> str | None:
    if not isinstance(text, str):
        return f"{field} must be a string, not {type(text).__name__}"
    try:
        return f"{field} is longer than {limit} bytes" if len(text) > limit or _size(text) > limit else None
    except UnicodeEncodeError:
        return f"{field} holds a lone surrogate, which is not valid text"


def _size(scalar: object) -> int:
    if isinstance(scalar, float):
        return len(canonical_json(scalar))
    return len(json.dumps(scalar, ensure_ascii=False).encode())


def _is_array(value: object) -> bool:
    return isinstance(value, list | tuple)


def _member(path: str, key: str) -> str:
    return f"{path}.{one_line(key, 64)}"


def _shown(value: object) -> str:
    text = one_line(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= MAX_SHOWN_CHARS else f"{text[:MAX_SHOWN_CHARS]}… (cut short)"
