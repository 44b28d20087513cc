"""Which class a recorded error is rebuilt as, and what that class says of its attributes.

A name may fit several classes: each call of a factory makes its own, and a script's are in `__main__` in one
process and in a module in the next. The classes that declarations name in `raises=` settle that.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import KW_ONLY, InitVar
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from flowkit.values.classes import STAND_IN, find_class, name_of, subclasses_of

T = TypeVar("T")

ErrorClasses: TypeAlias = tuple[type[Exception], ...]

preferred_classes: ContextVar[ErrorClasses] = ContextVar("flowkit_preferred_error_classes", default=())
"""The classes that the code at hand has declared, the nearest declaration's first."""


def preferring(classes: ErrorClasses, function: Callable[..., T], *arguments: Any, **named: Any) -> T:
    """Call a function that may rebuild errors, and have it look among these classes first."""
    token = preferred_classes.set((*classes, *preferred_classes.get()))
    try:
        return function(*arguments, **named)
    finally:
        preferred_classes.reset(token)


def find_error_class(
    lineage: Sequence[str], like: BaseException | None, *, is_declared: bool
) -> type[BaseException] | None:
    """Return the loaded class with a recorded lineage. `like` is the original, where it is still at hand."""
    name = lineage[0]
    if like is not None and name_of(own := type(like)) == name:
        return own.__mro__[1] if STAND_IN in vars(own) else own
    loaded = _loaded_class(lineage)
    if loaded is not None and not is_declared and "<locals>" not in name:
        return loaded
    namesakes = [
        kind
        for declared in preferred_classes.get()
        for kind in (declared, *reversed(subclasses_of(declared)))
        if kind.__qualname__ == name.partition(":")[2]
    ]
    in_place = (kind for kind in namesakes if name_of(kind) == name and _descends_as(kind, lineage))
    moved = (kind for kind in namesakes if _descends_as(kind, lineage))
    return next(in_place, None) or next(moved, loaded)


def lineage_of(kind: type) -> tuple[str, ...]:
    """Return the names of an exception class and its bases, nearest first."""
    return tuple(name_of(base) for base in kind.__mro__ if issubclass(base, BaseException))


def annotated_attributes(kind: type) -> dict[str, Any]:
    """Return the annotations in an exception class's body, as a dataclass's fields are."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        with suppress(Exception):  # They may name what only a type checker imports.
            found |= inspect.get_annotations(base, eval_str=True)
    return {
        name: hint
        for name, hint in found.items()
        if (typing.get_origin(hint) or hint) not in (typing.ClassVar, KW_ONLY)
        and not isinstance(hint, InitVar)
    }


@lru_cache(maxsize=256)
def attribute_types(kind: Any) -> dict[str, Any]:
    """Like `annotated_attributes`, with the constructor's parameters that it keeps under their own names."""
    kept: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            code, hints = constructor.__code__, {}
            with suppress(Exception):
                hints = typing.get_type_hints(constructor, include_extras=True)
            parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
            kept |= {name: hints.get(name, Any) for name in parameters if name in code.co_names}
    return kept | annotated_attributes(kind)


def _loaded_class(lineage: Sequence[str]) -> type[BaseException] | None:
    kind = find_class(lineage[0], BaseException)
    if kind is None:
        return None
    if name_of(kind) != lineage[0]:
        return kind if _descends_as(kind, lineage) else None
    # A library may give a subclass the name of its base, as pydantic-ai does to add `ModelHTTPError`.
    exact = (each for each in kind.__subclasses__() if lineage_of(each) == tuple(lineage))
    return next((each for each in exact if STAND_IN not in vars(each)), kind)


def _descends_as(kind: type, lineage: Sequence[str]) -> bool:
    """Return whether a class has the recorded bases, by name, as one that has only moved would."""
    recorded = {name.partition(":")[2] for name in lineage}
    return all(name.partition(":")[2] in recorded for name in lineage_of(kind))
