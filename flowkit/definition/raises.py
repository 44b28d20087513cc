"""Checking `raises=`: each class in it must be one that a recorded error can be rebuilt as."""

import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from flowkit.definition.callbacks import is_library_file
from flowkit.errors import DeclarationError, Defect
from flowkit.values.codec import ValueCodec
from flowkit.values.error_classes import ErrorClasses, annotated_attributes
from flowkit.values.failures import can_be_rebuilt
from flowkit.values.responses import SUMMARISED
from journal.common.terminal import one_line

Raises: TypeAlias = type[Exception] | Iterable[type[Exception]]


def checked_raises(given: Raises | None, owner: str, home: str) -> ErrorClasses | None:
    """Return the declared classes. `home` is the author's package, whose classes are never a library's."""
    if given is None:
        return None
    listed: list[Any] = [given]
    if isinstance(given, Iterable) and not isinstance(given, type | str):
        listed = list(given)
    for kind in listed:
        if fault := _class_fault(kind) or _attribute_fault(kind, home):
            raise DeclarationError(f"the raises= of {owner}: {fault}")
    if isinstance(given, dict):
        raise DeclarationError(
            f"the raises= of {owner} is a list of classes, not a dict: "
            "give a class its kind with a `fault` attribute, or in `Engine(faults=)`"
        )
    return tuple(dict.fromkeys(listed))


def _class_fault(kind: Any) -> str | None:
    if not isinstance(kind, type) or not issubclass(kind, BaseException):
        shown = one_line(repr(kind), 80)
        return f"{shown} is not an exception class: list classes, as in raises=[KeyError, OutOfStock]"
    if kind is Exception:
        return "Exception would make every bug an expected failure: list the classes that a caller handles"
    if not issubclass(kind, Exception):
        return f"{kind.__name__} is no Exception, so no step fails with it: raise a subclass of Exception"
    if issubclass(kind, Defect):
        return f"{kind.__name__} is a Defect, which nothing can catch: leave it out"
    if not can_be_rebuilt(kind):
        return (
            f"{kind.__name__} keeps its state outside Python, so it cannot be rebuilt from a record: "
            "catch it in the action, and raise a class of your own"
        )
    return None


def _attribute_fault(kind: type, home: str) -> str | None:
    """Say which annotated field of the author's class cannot be stored. A library's class merely loses it."""
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if is_library_file(filename, kind.__module__, home):
        return None
    for name, annotation in annotated_attributes(kind).items():
        try:
            if name not in SUMMARISED and not name.startswith("_"):
                ValueCodec(annotation)
        except NameError:  # It names a class that is not defined yet.
            continue
        except TypeError as error:
            return (
                f"{kind.__name__}.{name} cannot be stored ({error}): keep plain data in the error, or name "
                f"the attribute _{name} if only the code that raises it needs it"
            )
    return None
