"""The page of public names is exact, and each name explains itself."""

import inspect
import pkgutil
from functools import cached_property
from importlib import import_module

import flowkit
from flowkit import FlowError
from flowkit.values.canonical import Uncanonical
from tools.evidence.api_pages import FLOWKIT

LISTED, PUBLIC = FLOWKIT.modules, FLOWKIT.values


def modules():
    found = (each.name for each in pkgutil.walk_packages(flowkit.__path__, "flowkit."))
    return [flowkit, *(import_module(name) for name in found if not name.startswith("flowkit.cli"))]


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("flowkit", "projections"))


def test_the_page_lists_just_what_the_modules_export():
    assert {each.__name__: set(each.__all__) for each in modules() if hasattr(each, "__all__")} == LISTED


def test_each_public_name_method_and_property_has_a_docstring():
    bare = []
    for name, value in PUBLIC.items():
        if is_ours(value) and (inspect.isclass(value) or inspect.isfunction(value)):
            bare += [name] * (not value.__doc__)
        for base in filter(is_ours, value.__mro__ if inspect.isclass(value) else ()):
            bare += [
                f"{name}.{member}"
                for member, held in vars(base).items()
                if isinstance(held, property | cached_property | classmethod | staticmethod)
                or inspect.isfunction(held)
                if not member.startswith("_") and not held.__doc__
            ]
    assert bare == []


def test_each_error_that_can_reach_a_caller_is_public():
    errors = {
        value
        for module in modules()
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, FlowError) and not name.startswith("_")
    }
    internal = {Uncanonical}  # Its callers turn it into an error of their own.
    assert {error for error in errors if PUBLIC.get(error.__name__) is not error} == internal
