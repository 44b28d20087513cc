"""Finding a class by its recorded name, among those that the process has loaded. Nothing is imported."""

import sys
from typing import Any, TypeVar

T = TypeVar("T")

STAND_IN = "__flowkit_stand_in__"
"""Marks a subclass that was made only to give a rebuilt error its recorded message."""


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str, base: type[T]) -> type[T] | None:
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for step in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if isinstance(found, type) and issubclass(found, base):
        return found
    # A class made in a function, or one whose file has moved or now runs as a script.
    namesakes = [kind for kind in subclasses_of(base) if kind.__qualname__ == qualified]
    in_place = [kind for kind in namesakes if kind.__module__ == module]
    moved = [kind for kind in namesakes if kind.__module__.partition(".")[0] not in sys.stdlib_module_names]
    return in_place[-1] if in_place else moved[0] if len(moved) == 1 else None


def subclasses_of(base: type) -> list[Any]:
    found: dict[type, None] = {}
    pending = [base]
    while pending:
        children: list[type] = type.__subclasses__(pending.pop())
        for kind in children:
            if kind not in found and STAND_IN not in vars(kind):
                found[kind] = None
                pending.append(kind)
    return list(found)
