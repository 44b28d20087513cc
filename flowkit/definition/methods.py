"""`@action` and `@flow` on a method: each object gets a declaration of its own."""

import inspect
from collections.abc import Callable
from typing import Any

from flowkit.errors import DeclarationError


def is_method(function: object) -> bool:
    """Return whether something is a function in a class's body, whose object is yet to come."""
    return inspect.isfunction(function) and next(iter(inspect.signature(function).parameters), "") in (
        "self",
        "cls",
    )


class DeclaredMethod:
    """Declares the bound method when it is first read from an object, and keeps it there."""

    def __init__(self, function: Any, declare: Callable[[Any], object]) -> None:
        self.__wrapped__ = function
        self._declare = declare

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        name, kept = f"__flowkit_{self.__wrapped__.__qualname__}", getattr(instance, "__dict__", {})
        bound = self.__wrapped__.__get__(instance)
        if name not in kept or kept[name].code != bound:  # A copy of an object has its original's.
            kept[name] = self._declare(bound)
        return kept[name]

    def __call__(self, *arguments: object, **named: object) -> None:
        name = self.__wrapped__.__name__
        raise DeclarationError(f"{name} is a method, so call it on an object, as in `service.{name}(...)`")
