"""The inputs that fit a question, and the answer that they hold once they are filled in.

Inputs and choices are numbered, so that no stored text has to survive a trip through the browser.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from flowkit import Question
from journal.cli.commands import repeated_key
from journal.common.terminal import one_line
from journal_tools.ui.visits import BadRequest

Widget = Literal["text", "integer", "number", "choice", "lines", "json"]

_WIDGETS: dict[object, Widget] = {"string": "text", "integer": "integer", "number": "number"}


class Input(NamedTuple):
    """One input of a form. `path` is where its value goes in the answer, and is empty for the whole."""

    path: tuple[str, ...]
    widget: Widget
    schema: dict[str, Any]
    is_required: bool = True
    """Whether the answer must have its key. If it may be null, the input can still be left blank."""
    choices: tuple[object, ...] = ()

    @property
    def label(self) -> str:
        """What the form calls it."""
        return self.schema.get("title") or " / ".join(self.path).replace("_", " ") or "Answer"

    @property
    def may_be_null(self) -> bool:
        """Whether its schema allows null."""
        return bool(self.schema.get("nullable")) or None in self.schema.get("enum", ())

    @property
    def may_be_blank(self) -> bool:
        """Whether a blank means something: no key, null or an empty list."""
        return not self.is_required or self.may_be_null or self.widget == "lines"


def inputs_of(question: Question) -> list[Input]:
    """Return the inputs of a question's form."""
    schemas: dict[str, dict[str, Any]] = {
        "ask": {"type": "string"},
        "confirm": {"type": "boolean"},
        "select": {"enum": question.options},
        "json": question.schema or {},
    }
    return list(_inputs(schemas[question.kind], (), True))


def answer_in(inputs: list[Input], typed: Callable[[str], str]) -> object:
    """Put together what was typed into a form, whose inputs are named `input0`, `input1` and so on."""
    holder: dict[str, Any] = {}
    for number, input in enumerate(inputs):
        *outer, last = ("answer", *input.path)
        parent = holder
        for key in outer:
            parent = parent.setdefault(key, {})
        text = typed(f"input{number}")
        if text.strip():
            parent[last] = _value(input, text)
        elif not input.may_be_blank:
            raise BadRequest(f"{input.label} is blank: {'choose one' if input.choices else 'fill it in'}")
        elif input.is_required:
            parent[last] = None if input.may_be_null else []
    return holder["answer"]


def parse_json(text: str, what: str) -> Any:
    """Return the data in JSON that a person has typed."""
    text = text.removeprefix("\ufeff")
    try:
        value, repeated = msgspec.json.decode(text), repeated_key(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRequest(
            f'{what} is not JSON ({error}): text goes in straight quotes, as in "this"'
        ) from None
    if repeated is not None:
        raise BadRequest(f"{what} has the key {one_line(repr(repeated), 60)} twice: keep one")
    return value


def _inputs(schema: dict[str, Any], path: tuple[str, ...], is_required: bool) -> Iterator[Input]:
    kind, properties, required = schema.get("type"), schema.get("properties"), schema.get("required", ())
    if "enum" in schema or kind == "boolean":
        choices = tuple(choice for choice in schema.get("enum", (True, False)) if choice is not None)
        yield Input(path, "choice", schema, is_required, choices)
    elif properties and is_required and not schema.get("nullable") and properties.keys() >= set(required):
        for key, member in properties.items():
            yield from _inputs(member, (*path, key), key in required)
    elif kind == "array" and schema.get("items") == {"type": "string"}:
        yield Input(path, "lines", schema, is_required)
    else:
        yield Input(path, _WIDGETS.get(kind, "json"), schema, is_required)


def _value(input: Input, text: str) -> object:
    match input.widget:
        case "text":
            return text
        case "lines":
            return [line.strip() for line in text.split("\n") if line.strip()]
        case "json":
            return parse_json(text, input.label)
        case "choice":
            numbered = {str(number): choice for number, choice in enumerate(input.choices)}
            if text not in numbered:
                raise BadRequest(f"{input.label} has no such choice: choose one of those shown")
            return numbered[text]
        case _:
            return _number(input, text)


def _number(input: Input, text: str) -> float:
    with suppress(ValueError):
        return int(text)
    try:
        number = float(text)
    except ValueError:
        shown = one_line(text, 40)
        raise BadRequest(f"{input.label} must be a number such as 1200 or 0.5, not {shown!r}") from None
    return int(number) if input.widget == "integer" and number.is_integer() else number
