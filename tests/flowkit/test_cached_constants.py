"""A cached result never outlives a change of a constant that its action reads."""

import re
import threading
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from string import Template
from types import MappingProxyType, SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import structlog

from flowkit import action
from tests.support.running import calls
from tools.harness.processes import output_of

MIB = 1 << 20
TABLE = None


@action(cache=True)
def read() -> None:
    calls.append(TABLE is None)


@pytest.fixture
def runs(virtual, monkeypatch):
    """Assign the constant, call the action, and return whether its code ran."""

    def run(value):
        monkeypatch.setitem(globals(), "TABLE", value)
        calls.clear()
        virtual.run(read())
        return bool(calls)

    return run


@dataclass(frozen=True)
class Rule:
    part: object


class Settings(pydantic.BaseModel):
    rate: int = 0
    _discount: int = 0


def with_discount(discount):
    settings = Settings()
    settings._discount = discount
    return settings


class Client:
    def __init__(self, region):
        self.region, self.lock, self.requests, self.owner = region, threading.Lock(), 0, self

    def request(self):
        self.requests += 1
        return self.url

    def move(self, region):
        self.region = region

    @cached_property
    def url(self):
        return f"https://{self.region}.invalid"


KINDS = {
    "pattern": lambda n: re.compile("a" * 300 + str(n)),
    "flags": lambda n: re.compile("a", re.IGNORECASE if n else 0),
    "method": lambda n: re.compile(str(n)).search,
    "array": lambda n: np.full(2000, n),
    "shape": lambda n: np.zeros((2, 3) if n else (3, 2), order="F"),
    "objects": lambda n: np.array([{"n": n}], dtype=object),
    "scalar": np.int64,
    "pandas": lambda n: pd.DataFrame({"a": [n], "b": ["x"]}),
    "polars": lambda n: pl.DataFrame({"a": [n]}),
    "path": lambda n: Path(str(n)),
    "dataclass": Rule,
    "nested": lambda n: {"rules": [Rule(re.compile(str(n)))]},
    "model": lambda n: Settings(rate=n),
    "private": with_discount,
    "enum": lambda n: Enum("Level", {"LOW": n}).LOW,
    "template": lambda n: Template(f"$name {n}"),
    "namespace": lambda n: SimpleNamespace(rate=n),
    "object": Client,
    "deque": lambda n: deque([n]),
    "set": lambda n: {n, "a", Rule(1)},
    "proxy": lambda n: MappingProxyType({"a": n}),
    "order": lambda n: dict.fromkeys("ab" if n else "ba"),
    "tuple": lambda n: (1,) if n else [1],
    "zone": lambda n: datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/London" if n else "UTC")),
    "class": lambda n: Rule if n else Client,
    "partial": lambda n: partial(round, ndigits=n),
}


@pytest.mark.parametrize("kind", KINDS)
def test_another_value_misses_and_an_equal_one_hits(runs, kind):
    make = KINDS[kind]
    assert [runs(make(0)), runs(make(1)), runs(make(0)), runs(make(1))] == [True, True, False, False]


def test_what_the_action_has_an_object_change_is_state_and_what_others_change_is_not(virtual, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", client := Client("eu"))

    @action(cache=True)
    def fetch() -> str:
        region = []  # It only shares the attribute's name.
        region.append(TABLE.region)
        return f"{TABLE.request()} {region[0]}"

    assert virtual.run(fetch()) == virtual.run(fetch()) == "https://eu.invalid eu"
    assert client.requests == 1
    client.move("us")
    assert virtual.run(fetch()).endswith(" us")


def test_a_library_s_client_or_agent_does_not_stop_the_cache(runs):
    from openai import OpenAI
    from pydantic_ai import Agent

    def make():
        return [OpenAI(api_key="unused"), Agent("test"), structlog.get_logger(), threading.Lock()]

    assert [runs(make()), runs(make())] == [True, False]


def test_products_that_captured_other_arrays_share_no_result(open_engine):
    def make(weights):
        return action(lambda: int(weights[0]), name="weigh", cache=True)

    for weight in (1, 2):
        with open_engine() as engine:
            assert engine.run(make(np.array([weight]))()) == weight


@pytest.mark.parametrize("make", [lambda: {0: 1, "text": "x" * 2 * MIB}, lambda: np.ones(MIB)])
def test_a_large_constant_that_is_edited_in_place_misses(runs, make):
    table = make()
    assert [runs(table), runs(table)] == [True, False]
    table[0] = 2
    assert [runs(table), runs(table)] == [True, False]


@pytest.mark.parametrize("other", [True, 1.0, "1", b"1", [1], (1,), {1}, Rule(1)])
def test_a_plain_table_misses_after_any_edit_and_hits_once_that_is_taken_back(runs, other):
    table = {"rows": [{"part": 1}]}
    assert [runs(table), runs(table)] == [True, False]
    table["rows"][0]["part"] = other
    assert [runs(table), runs(table)] == [True, False]
    table["rows"][0]["part"] = 1
    assert [runs(table), runs(table)] == [False, False]


def test_text_counts_whatever_its_size(runs):
    text = "x" * 65 * MIB
    assert [runs(text), runs(text), runs(text + "y")] == [True, False, True]


def cyclic():
    table = []
    table.append(table)
    return table


@pytest.mark.parametrize(
    ("make", "said"),
    [(lambda: ["x" * MIB] * 65, "64 MiB"), (cyclic, "cannot be read"), (lambda: np.array([lambda: 0]), "")],
)
def test_nothing_is_cached_while_a_constant_cannot_be_read(runs, make, said):
    table = make()
    with structlog.testing.capture_logs() as logs:
        assert [runs(table), runs(table)] == [True, True]
    [reason] = [each["reason"] for each in logs if each["event"] == "a step is not cached"]
    assert re.search(f"TABLE.*{said}.*idempotency_key", reason)
    assert [runs(1), runs(1)] == [True, False]


def test_a_key_of_one_s_own_caches_it_all_the_same(virtual, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", cyclic())

    @action(cache=True, idempotency_key={"table": 1})
    def keyed() -> None:
        calls.append(len(TABLE))

    virtual.run(keyed())
    virtual.run(keyed())
    assert calls == [1]


class Base:
    RATE = 1


class Pricing(Base):
    class Limits:
        MOST = 1

    def price(self) -> int:
        return self.RATE


@pytest.mark.parametrize(
    ("code", "owner", "name"),
    [
        (lambda: Pricing.RATE, Base, "RATE"),
        (lambda: Pricing.Limits.MOST, Pricing.Limits, "MOST"),
        (Pricing().price, Base, "RATE"),
    ],
)
def test_a_constant_counts_wherever_its_class_has_it_from(virtual, monkeypatch, code, owner, name):
    price = action(code, name="price", cache=True)
    assert virtual.run(price()) == 1
    monkeypatch.setattr(owner, name, 2)
    assert virtual.run(price()) == 2


@pytest.mark.slow
def test_another_process_finds_the_result(tmp_path):
    source = f"""
        import sys
        import {__name__} as module
        from flowkit import Engine

        module.TABLE = [set("abcdefgh"), *(make(0) for make in module.KINDS.values())]
        with Engine(sys.argv[1]) as engine:
            engine.run(module.read())
        print(len(module.calls))
    """
    assert [output_of(source, str(tmp_path / "a.journal")) for _ in range(2)] == ["1", "0"]
