"""The inputs that fit a question, and the answer that they hold once they are filled in.

Inputs and choices are numbered, so that no stored text has to survive a trip through the browser.
A default is shown in its input, so a blank never stands for one that could have been shown.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from flowkit.values.answers import mismatch
from journal_tools.ui import scalars
from journal_tools.ui.visits import BadRequest, Visit
from projections.flows.events import QuestionAsked

Widget: TypeAlias = Literal["text", "scalar", "choice", "several", "lines", "json", "group"]
Blank: TypeAlias = Literal["omitted", "none", "empty"]
FormValues: TypeAlias = dict[str, list[str]]
"""What a form's controls hold, by their names."""

_OMITTED: Any = object()


class Input(NamedTuple):
    """One input of a form, or a group of them. `path` is where its value goes in the answer."""

    name: str
    path: tuple[str, ...]
    widget: Widget
    schema: dict[str, Any]
    is_required: bool
    """Whether the answer must have its key."""
    kind: str = ""
    """The kind of its value, or of each of its lines: one of `scalars.EXPECTED`."""
    choices: tuple[object, ...] = ()
    members: tuple["Input", ...] = ()

    @property
    def label(self) -> str:
        """What the form calls it."""
        return self.schema.get("title") or " / ".join(self.path).replace("_", " ") or "Answer"

    @property
    def bounds(self) -> str:
        """In words, the bounds of its number, or of each of its numbers."""
        return scalars.bounds_of(self.schema.get("items", self.schema))

    @property
    def blanks(self) -> list[Blank]:
        """What it may mean to leave it blank. The first holds unless another is chosen."""
        is_nullable = self.schema.get("nullable") or None in self.schema.get("enum", ())
        is_optional_text = self.widget == "text" and (is_nullable or not self.is_required)
        possible: dict[Blank, object] = {
            "omitted": not self.is_required and "default" not in self.schema,
            "none": is_nullable,
            "empty": is_optional_text or self.widget in ("lines", "several"),
        }
        return [meaning for meaning, is_possible in possible.items() if is_possible]


def form_of(question: QuestionAsked) -> Input:
    """Return the input for the whole answer to a question."""
    schemas: dict[str, dict[str, Any]] = {
        "ask": {"type": "string"},
        "confirm": {"type": "boolean"},
        "select": {"enum": question.options},
        "json": question.form or question.schema or {},
    }
    return _input(schemas[question.kind], (), True, count())


def filled_in(input: Input, value: Any = _OMITTED) -> FormValues:
    """Return what the controls of an input hold to give a value, or else its default."""
    value = input.schema.get("default", _OMITTED) if value is _OMITTED else value
    if input.widget == "group":
        given = value if isinstance(value, dict) else {}
        typed = {input.name: ["on"]} if isinstance(value, dict) else {}
        for member in input.members:
            typed |= filled_in(member, given.get(member.path[-1], _OMITTED))
        return typed
    if value is _OMITTED:
        return {}
    if (meaning := "none" if value is None else "empty" if value in ("", []) else "") in input.blanks:
        return {f"{input.name}-blank": [meaning]}
    if input.choices:
        chosen = value if input.widget == "several" and isinstance(value, list) else [value]
        return {input.name: [str(number) for number, each in enumerate(input.choices) if each in chosen]}
    if input.widget == "json":
        return {input.name: [msgspec.json.format(msgspec.json.encode(value)).decode()]}
    if input.widget == "scalar" and input.kind == "date-time":
        with suppress(TypeError, ValueError):
            at = datetime.fromisoformat(value)
            local = at.replace(tzinfo=None).isoformat(timespec="seconds" if at.second else "minutes")
            return {input.name: [local], f"{input.name}-zone": [at.strftime("%z") or "none"]}
    lines = value if input.widget == "lines" and isinstance(value, list) else [value]
    return {input.name: ["\n".join(scalars.text_of(input.kind, line) for line in lines)]}


def answer_in(input: Input, visit: Visit) -> Any:
    """Return the value that was typed into an input."""
    if input.widget == "group":
        return _members(input, visit)
    text = visit.text(input.name)
    if not (text if input.widget == "text" and input.blanks else text.strip()):
        return _blank(input, visit)
    if "default" in input.schema and _is_untouched(input, visit):
        return input.schema["default"]  # Its text may not have held all of it.
    match input.widget:
        case "text":
            return text
        case "json":
            return scalars.parse_json(text, input.label, input.schema)
        case "choice":
            return _choice(input, text)
        case "several":
            return [_choice(input, each) for each in visit.fields.getlist(input.name)]
        case "lines":
            lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
            return [_scalar(input, line, f"line {number} of {input.label}", visit) for number, line in lines]
        case _:
            return _scalar(input, text, input.label, visit)


def _input(schema: dict[str, Any], path: tuple[str, ...], is_required: bool, numbers: Iterator[int]) -> Input:
    if schema.get("default", _OMITTED) is None and mismatch(None, schema, ""):  # As in `name: str = None`.
        schema = {keyword: value for keyword, value in schema.items() if keyword != "default"}
    properties, required = schema.get("properties"), schema.get("required", ())
    if properties and properties.keys() >= set(required) and "enum" not in schema:
        defaults = {key: {"default": value} for key, value in (schema.get("default") or {}).items()}
        members = tuple(
            _input(member | defaults.get(key, {}), (*path, key), key in required, numbers)
            for key, member in properties.items()
        )
        return Input(f"{members[0].name}-in{len(path)}", path, "group", schema, is_required, members=members)
    is_list = schema.get("type") == "array" and "enum" not in schema
    single = schema.get("items", {}) if is_list else schema
    kind = single.get("format") or single.get("type", "")
    input = Input(f"input{next(numbers)}", path, "json", schema, is_required)
    if "enum" in single or (kind == "boolean" and not is_list):
        choices = tuple(choice for choice in single.get("enum", (True, False)) if choice is not None)
        return input._replace(widget="several" if is_list else "choice", choices=choices)
    if is_list and kind in ("string", "text") and not all(map(_fits_a_line, schema.get("default") or ())):
        return input
    if kind == "string":
        return input._replace(widget="lines" if is_list else "text", kind="text")
    if kind in scalars.EXPECTED:
        return input._replace(widget="lines" if is_list else "scalar", kind=kind)
    return input


def _fits_a_line(text: object) -> bool:
    """Return whether a text would come back the same from a box that holds one a line."""
    return isinstance(text, str) and text.strip().splitlines() == [text]


def _members(group: Input, visit: Visit) -> Any:
    if group.blanks and not visit.text(group.name):
        if not _is_untouched(group, visit, or_blank=True):
            raise BadRequest(f"{group.label} is filled in, but not ticked: tick it, or clear its fields")
        return _blank(group, visit)
    values = {member.path[-1]: answer_in(member, visit) for member in group.members}
    return {key: value for key, value in values.items() if value is not _OMITTED}


def _is_untouched(input: Input, visit: Visit, *, or_blank: bool = False) -> bool:
    if input.widget == "group":
        return all(_is_untouched(member, visit, or_blank=or_blank) for member in input.members)
    typed = [text.replace("\r\n", "\n") for text in visit.fields.getlist(input.name) if text]
    shown, zone = filled_in(input), f"{input.name}-zone"
    is_same = typed == shown.get(input.name, []) and shown.get(zone) in (None, [visit.text(zone)])
    return is_same or (or_blank and not typed)


def _blank(input: Input, visit: Visit) -> Any:
    if not input.blanks:
        raise BadRequest(f"{input.label} is blank: {'choose one' if input.choices else 'fill it in'}")
    chosen = visit.text(f"{input.name}-blank")
    meanings = {"omitted": _OMITTED, "none": None, "empty": "" if input.widget == "text" else []}
    return meanings[chosen if chosen in input.blanks else input.blanks[0]]


def _choice(input: Input, text: str) -> object:
    numbered = {str(number): choice for number, choice in enumerate(input.choices)}
    if text not in numbered:
        raise BadRequest(f"{input.label} has no such choice: choose one of those shown")
    return numbered[text]


def _scalar(input: Input, text: str, label: str, visit: Visit) -> object:
    chosen = visit.text(f"{input.name}-zone")
    try:
        zones = {"": visit.zone, "none": None}
        zone = zones[chosen] if chosen in zones else datetime.strptime(chosen, "%z").tzinfo
    except ValueError:
        raise BadRequest(f"{label} has no such zone: choose one of those shown") from None
    value = scalars.value_of(input.kind, text, label, zone)
    if not scalars.is_within(value, input.schema.get("items", input.schema)):
        raise BadRequest(f"{label} must be {input.bounds}, not {value}")
    return value
