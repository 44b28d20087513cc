"""`flowkit flows`."""

from pathlib import Path

import pytest

SHOP = '''
import threading
from dataclasses import dataclass
from flowkit import *

print("importing")


@dataclass
class Order:
    sku: str
    count: int = 1


@dataclass
class OutOfStock(Exception):
    sku: str


@action(tier="irreversible", capabilities=[], raises=[])
def charge(cents: int) -> str | None:
    return "receipt"


def with_surrogate(function):
    # From Python 3.13 on, a docstring that holds one does not compile.
    function.__doc__ = function.__doc__.replace("none", "none\\ud800")
    return function

@flow(
    raises=OutOfStock,
    version=2,
    capabilities=["net:get:https://shop.example/**"],
    effects=Effects(reads=["prices/**"], tier="irreversible"),
    annotations={"team": "sales", "lock": threading.Lock()},
)
@with_surrogate
def buy(orders: list[Order], note: str = "") -> Node[str | None]:
    """Buy things.\\x1b[2J

    capabilities  none
    """
    return charge(1)


@flow(model_invocable=False, pool="back office")
def audit() -> Node[None]:
    return done(None)


def make(journal, **options):
    return Engine(journal, flows=[buy], **options)
'''


@pytest.fixture(autouse=True)
def shop_without_a_journal(flowkit, monkeypatch):
    monkeypatch.delenv("FLOWKIT_JOURNAL")
    Path("shop.py").write_text(SHOP)


def test_it_prints_schemas_descriptions_and_authority(flowkit):
    before = set(Path().iterdir())
    lines = flowkit("flows shop.py").stdout.splitlines()
    assert [line for line in lines if not line.startswith("  site ")] == [
        "importing",
        "flow audit() -> null",
        "  capabilities  those of its caller",
        "  models        may not call it",
        "  pool          back office",
        "  target        shop.py:audit",
        "",
        'flow buy(orders: array of Order, note: string = "") -> string | null',
        "    | Buy things.\\x1b[2J",
        "    | ",
        "    | capabilities  none\\ud800",
        "  raises        OutOfStock(sku: string)",
        "  type          Order = {sku: string, count: integer = 1}",
        "  capabilities  net:get:https://shop.example/**",
        "  effects       reads prices/**; writes nothing; hermetic; irreversible",
        "  irreversible  charge",
        "  version       2",
        "  target        shop.py:buy",
        "",
        "action charge(cents: integer) -> string | null",
        "  raises        nothing",
        "  capabilities  none",
        "  tier          irreversible",
        "  target        shop.py:charge",
    ]
    assert set(Path().iterdir()) == before


def test_its_json_stands_alone(flowkit):
    [buy] = flowkit.json("flows shop:buy")["flows"]
    assert (buy["name"], buy["kind"], buy["target"], buy["model_invocable"]) == (
        "buy",
        "flow",
        "shop:buy",
        True,
    )
    assert buy["input"]["required"] == ["orders"]
    assert [error["class"] for error in buy["errors"]] == ["shop:OutOfStock"]
    assert buy["effects"] == {
        "reads": ["prices/**"],
        "writes": [],
        "mode": "hermetic",
        "tier": "irreversible",
    }
    assert buy["annotations"] == {"team": "sales", "lock": "<lock>"}
    assert "shop.py:" in buy["site"]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("shop.py --kind action", ["charge"]),
        ("shop.py --model-invocable", ["buy"]),
        ("shop.py:make", ["buy", "charge"]),
        ("shop.py:make shop.py app.py:digest", ["audit", "buy", "digest", "charge"]),
        ("shop.py:audit --kind action", []),
    ],
)
def test_targets_and_options_choose_what_is_listed(flowkit, arguments, names):
    assert [each["name"] for each in flowkit.json(f"flows {arguments}")["flows"]] == names


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "holds no flow or action"),
        ("raise OSError('no disk')", "cannot be imported: OSError: no disk"),
        ("from flowkit import action\n@action\ndef f(a: 'Missing'): ...", "'Missing' is not defined"),
    ],
)
def test_a_target_that_cannot_be_listed_is_refused_in_one_line(flowkit, source, message):
    Path("shop.py").write_text(source)
    [line] = flowkit("flows shop.py", 2).stderr.splitlines()
    assert message in line
