from importlib import import_module

import pytest

from journal import JournalError, errors
from tools.evidence.api_pages import PAGES, attributes
from tools.evidence.surface import current, losses, pinned
from tools.harness.processes import ROOT


def test_nothing_public_has_gone():
    assert list(losses(pinned(), current())) == []


def test_all_that_is_public_is_pinned():
    assert current() == pinned(), "run `python -m tools.evidence pin-names`"


@pytest.mark.parametrize("page", PAGES, ids=["the rest", "flowkit"])
def test_all_that_a_page_lists_exists(page):
    assert [name for name, value in page.values.items() if value is None] == []
    kinds = [kind for kind in (*page.values.values(), *page.given.values()) if isinstance(kind, type)]
    assert [(kind, name) for kind in kinds for name in page.members(kind) - attributes(kind)] == []


@pytest.mark.parametrize("module", ["journal", "projections", "square", "square.flows", "square.legacy"])
def test_the_page_lists_just_what_a_package_exports(module):
    assert PAGES[0].modules[module] == set(import_module(module).__all__)


def test_the_page_lists_every_error_of_the_journal():
    kinds = {name: value for name, value in vars(errors).items() if isinstance(value, type)}
    assert PAGES[0].modules["journal.errors"] == {
        name for name, kind in kinds.items() if issubclass(kind, JournalError)
    }


def test_the_manual_names_each_variable():
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    variables = [name.removeprefix("variable ") for name in pinned() if name.startswith("variable ")]
    assert [name for name in variables if f"`{name}`" not in manual] == []


def test_the_snapshot_holds_each_kind_of_thing():
    names = pinned()
    assert names["flowkit.Engine.run()"][:3] == ["1.node", "id=", "deadline="]
    assert "tier=" in names["flowkit.action()"]
    assert "id" in names["square.Activity"]
    assert names["flowkit.workspace.Glob()"] == ["1.include", "exclude="]
    assert "capability" in names["flowkit.workspace.CapabilityDenied"]
    assert "cwd=" in names["Step.spawn.arun()"]
    assert "--reply" in names["$ square express"]
    assert "POST" in names["console /TOKEN/answer"]
    assert {"body", "noWait="} <= set(names["mcp express()"])
    assert {"variable FLOWKIT_JOURNAL", "variable SQUARE_CODEX_BIN", "variable SQUARE_WATCH_POLL_MS"} <= set(
        names
    )


def test_the_snapshot_holds_nothing_that_the_pages_leave_out():
    names = pinned()
    assert {"flowkit.Handle()", "flowkit.Node.use()", "projections.square.land()"}.isdisjoint(names)
    assert "epoch" not in names["flowkit.Run"]


@pytest.mark.parametrize(
    ("now", "lost"),
    [
        ({"f()": ["1.a=", "2.b=", "c="], "g()": []}, []),
        ({}, ["f() is gone"]),
        ({"f()": ["1.a"]}, ["f() has lost b="]),
        ({"f()": ["1.a", "b"]}, ["f() has lost b="]),
        ({"f()": ["a", "b="]}, ["f() has lost 1.a"]),
        ({"f()": ["1.a", "b=", "c"]}, ["f() now needs c"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_a_loss(now, lost):
    assert list(losses({"f()": ["1.a", "b="]}, now)) == lost
