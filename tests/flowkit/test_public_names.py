"""The page of public names is exact, and each name explains itself."""

import inspect
import pkgutil
import re
from collections import defaultdict
from functools import cached_property
from importlib import import_module

import pytest

import flowkit
from flowkit import FlowError
from flowkit.canonical import Uncanonical
from tests.processes import ROOT

MODULES, MEMBERS = (
    re.findall(r"^\| `([\w.]+)` .*?([^|]*)\|$", section, re.MULTILINE)
    for section in (ROOT / "docs/flowkit-api.md").read_text().split("## Members")
)
LISTED = defaultdict(set)
for module, names in MODULES:
    LISTED[module].update(re.findall(r"`(\w+)`", names))
PUBLIC = {name: getattr(import_module(module), name) for module, names in LISTED.items() for name in names}


def modules():
    found = (each.name for each in pkgutil.walk_packages(flowkit.__path__, "flowkit."))
    return [flowkit, *(import_module(name) for name in found if not name.startswith("flowkit.cli"))]


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("flowkit", "projections"))


def test_the_page_lists_just_what_the_modules_export():
    assert {each.__name__: set(each.__all__) for each in modules() if hasattr(each, "__all__")} == LISTED


@pytest.mark.parametrize(("owner", "listed"), MEMBERS, ids=[owner for owner, _ in MEMBERS])
def test_each_listed_member_exists(owner, listed):
    kind = PUBLIC[owner]
    assigned = kind.__init__.__code__.co_names if inspect.isfunction(kind.__init__) else ()
    members = {*dir(kind), *vars(kind), *inspect.get_annotations(kind), *assigned}
    twins = [f"a{name}" for name in re.findall(r"`(\w+)`†", listed)]
    assert {*re.findall(r"`(\w+)`", listed), *twins} - members == set()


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
