"""`schema()`: JSON Schema that takes what the declaration takes."""

import enum
import json
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import msgspec
import pydantic
import pytest
from jsonschema import Draft202012Validator

from flowkit import Action, Codec, Node, done, flow

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Tree:
    """A branch, and those on it."""

    size: int
    children: list["Tree"] = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    content: T


class Cat(msgspec.Struct, tag=True, rename="camel"):
    lives_left: int


class Point(NamedTuple):
    x: int
    y: int = 0


class Options(TypedDict):
    depth: int
    fast: NotRequired[bool]


class Street(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name")


class Address(pydantic.BaseModel):
    street: Street


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (int | None, None, "1"),
        (Annotated[int, msgspec.Meta(ge=1)], 1, 0),
        (Annotated[list[str], msgspec.Meta(max_length=1)], ["a"], ["a", "b"]),
        (Colour, "red", "RED"),
        (Literal[1, "a"], "a", 2),
        (date, "2026-01-01", 1),
        (Path, "a/b", 1),
        (dict[str, set[int]], {"a": [1]}, {"a": ["1"]}),
        (tuple[int, str], [1, "a"], [1]),
        (Point, [1], []),
        (Options, {"depth": 1}, {"fast": True}),
        (Tree, {"size": 1, "children": [{"size": 2}]}, {"size": 1, "children": [{}]}),
        (Tree | Cat, {"type": "Cat", "livesLeft": 9}, {"type": "Dog", "livesLeft": 9}),
        (tuple[Box[int], Box[str]], [{"content": 1}, {"content": "a"}], [{"content": 1}, {"content": 1}]),
        (list[Address], [{"street": {"Name": "High"}}], [{"street": {"Name": 1}}]),
    ],
)
def test_a_schema_takes_what_its_type_takes(annotation, good, bad):
    declared = Action.declare("take", payload={"value": annotation}, success=annotation)
    schema = json.loads(json.dumps(declared.schema()))
    declared.contract.decode(json.dumps({"value": good}).encode(), is_recorded=False)
    for part, wrap in (("input", lambda value: {"value": value}), ("result", lambda value: value)):
        Draft202012Validator.check_schema(schema[part])
        validator = Draft202012Validator(schema[part])
        assert (validator.is_valid(wrap(good)), validator.is_valid(wrap(bad))) == (True, False)


def test_a_type_whose_json_only_its_code_knows_allows_anything():
    coded = Annotated[complex, Codec(encode=str, decode=complex)]
    schema = Action.declare("take", payload={"a": coded, "b": Any}).schema()
    assert (schema["input"]["properties"], schema["errors"]) == ({"a": {}, "b": {}}, None)


def test_it_has_defaults_descriptions_and_declared_errors():
    class TooTall(Exception):
        """It would not fit."""

        def __init__(self, message: str, *, tree: Tree) -> None:
            super().__init__(message)
            self.tree = tree

    @flow(raises=[TooTall])
    def plant(kind: str, count: int = 1) -> Node[None]:
        return done(None)

    schema = plant.schema()
    assert schema["input"] == {
        "type": "object",
        "properties": {"kind": {"type": "string"}, "count": {"type": "integer", "default": 1}},
        "required": ["kind"],
        "additionalProperties": False,
    }
    assert schema["result"] == {"type": "null"}
    [error] = schema["errors"]
    assert (error["name"], error["description"]) == ("TooTall", "It would not fit.")
    assert error["attributes"]["properties"] == {"tree": {"$ref": "#/$defs/Tree"}}
    assert error["attributes"]["$defs"]["Tree"]["description"] == "A branch, and those on it."
