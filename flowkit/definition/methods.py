"""`@action` and `@flow` on a method: each object gets a declaration of its own."""

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from flowkit.errors import DeclarationError


def is_method(function: object) -> bool:
    """Return whether something is a function in a class's body, whose object is yet to come."""
    return inspect.isfunction(function) and next(iter(inspect.signature(function).parameters), "") in (
        "self",
        "cls",
    )


class DeclaredMethod(property):
    """Declares the bound method as it is read from an object. As a `property`, it is no field of a model."""

    def __init__(self, function: Any, declare: Callable[[Any], object]) -> None:
        super().__init__(self._declaration_for)
        self.__wrapped__ = function
        self._declare = declare
        # A declaration keeps its object alive, so an id is not used again while it is here.
        self._declared: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def _declaration_for(self, instance: object) -> object:
        if (declared := self._declared.get(id(instance))) is None:
            declared = self._declared[id(instance)] = self._declare(self.__wrapped__.__get__(instance))
        return declared

    def __call__(self, *arguments: object, **named: object) -> None:
        name = self.__wrapped__.__name__
        raise DeclarationError(f"{name} is a method, so call it on an object, as in `service.{name}(...)`")
