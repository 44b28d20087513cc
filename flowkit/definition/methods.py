"""`@action` and `@flow` on a method: each object gets a declaration of its own."""

import inspect
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from flowkit.errors import DeclarationError


def signature_of_function(function: Callable[..., Any]) -> inspect.Signature:
    """Return a signature, even if its annotations name a class that is not defined yet."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def is_method(function: object) -> bool:
    """Return whether something is a function in a class's body, whose object is yet to come."""
    return inspect.isfunction(function) and next(iter(signature_of_function(function).parameters), "") in (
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
