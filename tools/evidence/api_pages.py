"""The two pages that say which Python names are public, read by the rules of docs/reference/api.md."""

import dataclasses
import inspect
import re
from collections import defaultdict
from importlib import import_module
from pkgutil import resolve_name

import msgspec

from tools.harness.processes import ROOT

_REFERENCE = ROOT / "docs" / "reference"
_GIVEN = {
    "Journal.watch": "journal.core.watch:Watch",
    "Transaction.leases": "journal.core.leases:Leases",
    "WriteTransaction.leases": "journal.core.leases:WritableLeases",
    "Snapshot.held": "square.results:Hold",
    "Snapshot.participants": "square.results:Member",
    "origin_of": "projections.square.origins:Origin",
    "Graph.nodes": "flowkit.plan.vertex:Vertex",
    "Graph.edges": "flowkit.plan.vertex:Edge",
    "Graph.diagnostics": "flowkit.plan.vertex:Diagnostic",
    "StepView.wait": "flowkit.runs.views:Wait",
    "BulkReport.refusals": "flowkit.runs.bulk:Refusal",
    "Step.fs": "flowkit.workspace.fs:FileSystem",
    "Step.spawn": "flowkit.workspace.spawn:Spawner",
    "Step.spawn.run": "flowkit.workspace.processes:Finished",
    "Step.http": "flowkit.workspace.http:Http",
    "Step.jj": "flowkit.workspace.jj:Jj",
}
"""The internal class of what each of these gives. It may move or be renamed, if its members stay."""


class Page:
    def __init__(self, name):
        modules, members = (
            re.findall(r"^\| `([\w.]+)` .*?([^|]*)\|$", section, re.MULTILINE)
            for section in (_REFERENCE / name).read_text().split("## Modules")[1].split("## Members")
        )
        self.modules = defaultdict(set)
        self.may_be_called = set()
        for module, cell in modules:
            self.modules[module].update(re.findall(r"`(\w+)(?:\(…\))?`", cell))
            self.may_be_called.update(re.findall(r"`(\w+)\(…\)`", cell))
        self.values = {
            name: getattr(import_module(module), name, None)
            for module, names in self.modules.items()
            for name in names
        }
        self.given = {owner: resolve_name(_GIVEN[owner]) for owner, _ in members if owner in _GIVEN}
        self._rows = {self.given.get(owner) or self.values[owner]: cell for owner, cell in members}

    def members(self, kind):
        """Return the names that the page promises on a class, whether or not it has them."""
        internal = self.given.values()
        bases = [base for base in kind.__mro__ if base in internal or kind not in internal]
        cells = " ".join(self._rows.get(base, "") for base in bases)
        names = {*re.findall(r"`(\w+)`", cells), *(f"a{name}" for name in re.findall(r"`(\w+)`†", cells))}
        if kind not in self._rows or "Its fields" in self._rows[kind]:
            names.update(fields(kind))
        return names


def fields(kind):
    """Return the fields of a class of plain data, and none for any other."""
    if issubclass(kind, msgspec.Struct):
        return kind.__struct_fields__
    if "__dataclass_fields__" in vars(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", ())


def attributes(kind):
    """Return what the instances of a class have, with all that its constructors name."""
    found = set(dir(kind))
    for base in kind.__mro__:
        found.update(vars(base), inspect.get_annotations(base))
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            found.update(constructor.__code__.co_names)
    return found


FLOWKIT = Page("flowkit-api.md")
PAGES = (Page("api.md"), FLOWKIT)
