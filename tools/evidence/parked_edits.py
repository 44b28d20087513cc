"""A program whose runs are parked, and which is then edited. 0.1.0 wrote the pinned file, with this module.

So the program uses only what 0.1.0 had. Under any later version, `write` would not give the same file.
"""

import importlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from flowkit import Engine
from journal import Journal
from journal.transfer import export_log

APP = """
from dataclasses import dataclass, field
from datetime import datetime
from typing import NotRequired, TypedDict
from uuid import UUID, uuid4

import msgspec, pydantic
from flowkit import *
from tests.support.running import calls

@dataclass
class Quote:
    cents: int
    currency: str = "EUR"  # quote

class Options(pydantic.BaseModel):
    model: str
    effort: int = 1  # options

class Line(msgspec.Struct):
    text: str  # line

@action
def quote(options: Options, rounding: int = 1) -> Quote:
    calls.append("quote")
    return Quote(100)

@action
def audit(what: str = "") -> None:
    calls.append("audit")

@action
def print_line(line: Line, quoted: Quote) -> str:
    calls.append(line.text)
    return line.text

@action(tier="irreversible")
def email(quoted: Quote, subject: str) -> None:
    calls.append("email")

@action
def recall() -> None:
    calls.append("recall")

@flow
def pay(quoted: Quote) -> Node[str]:
    return done(f"paid {quoted.cents}")

@flow
def planned(customer: str, rush: bool = False) -> Node[str]:
    quoted = quote(Options(model=customer))
    lines = each([Line("a"), Line("b")], lambda line: print_line(line, quoted.output))
    ready = lines  # insert
    sent = ready.then(email(quoted.output, "Your quote").undo(recall()))
    answer = sent.then(race(confirm("Pay?", name="pay"), wait_for("never", bool)))
    return answer.branch(bool, then=pay.to(quoted.output), otherwise=fail(LookupError()))

@action
async def coded(customer: str, rush: bool = False) -> str:
    quoted = await quote(Options(model=customer))
    await each([Line("a"), Line("b")], lambda line: print_line(line, quoted))
    pass  # insert
    await email(quoted, "Your quote").undo(recall())
    if not await race(confirm("Pay?", name="pay"), wait_for("never", bool)):
        raise LookupError
    return await pay(quoted)

class Address(TypedDict):
    city: str  # address

@dataclass
class Item:
    name: str
    count: int = 1  # item

class Box(msgspec.Struct):
    items: list[Item]
    to: Address
    wrap: str = "paper"  # box

class Order(pydantic.BaseModel):
    customer: str
    extras: list[Item] = []
    speed: str = "slow"  # order

@action
def pack(order: Order, gift: Item, padding: int = 1) -> list[Box]:
    calls.append("pack")
    return [Box([*order.extras, gift], {"city": city}) for city in ("Oslo", "Lima")]

@action(tier="irreversible")
def ship(box: Box, order: Order, label: Item, carrier: str = "post") -> Item:
    calls.append("ship")
    return Item(box.to["city"])

@action
def unship(shipped: Item, reason: str = "undone") -> None:
    calls.append("unship")

@action
def stamp(order: Order, boxes: list[Box]) -> str:
    calls.append("stamp")
    return repr((order, boxes))

@action
def weigh(boxes: list[Box], unit: str) -> int:
    calls.append("weigh")
    return len(boxes)

@flow
def weighing(boxes: list[Box], unit: str = "kg") -> Node[int]:
    return weigh(boxes, unit)

@flow
def insure(order: Order, boxes: list[Box], cover: int = 10) -> Node[bool]:
    return weigh(boxes, f"{cover}").then(confirm("Insure?", name="insure"))

@flow
def planned_order(order: Order) -> Node[bool]:
    boxes = pack(order, Item("card"))
    shipped = each(boxes.output, lambda box: ship(box, order, Item("label")).undo(lambda it: unship(it)))
    insured = shipped.then(weighing(boxes.output)).then(insure.child(order, boxes.output))
    before, after = stamp(order, boxes.output), stamp(order, boxes.output)
    again = before.then(wait_for("again")).then(after)
    same = compute(lambda one, other: one == other, before.output, after.output)
    return insured.branch(bool, then=again.then(same), otherwise=fail(LookupError()))

@action
async def coded_order(order: Order) -> bool:
    boxes = await pack(order, Item("card"))
    await each(boxes, lambda box: ship(box, order, Item("label")).undo(lambda it: unship(it)))
    await weighing(boxes)
    if not await insure.child(order, boxes):
        raise LookupError
    before = await stamp(order, boxes)
    await wait_for("again")
    return before == await stamp(order, boxes)

@flow
def looping_order(order: Order, turns: int = 2) -> Node[str]:
    unit = done(Item("scale")).map(lambda scale: f"{scale.name} {order.customer}")
    answer = weigh([], unit.output).then(confirm("Again?", name="again"))
    return answer.branch(bool, then=looping_order.to(order, turns - 1), otherwise=done(order.customer))

def start(program):
    return globals()[program](Order(customer="rei", extras=[Item("pen", 2)]) if "order" in program else "rei")
"""
PROGRAMS = ("planned", "coded", "planned_order", "coded_order", "looping_order")


def write(folder):
    """Write a file for each program, with one run that waits for an answer."""
    system = os.uname()
    with (
        tempfile.TemporaryDirectory() as home,
        patch("os.uname", lambda: os.uname_result((system[0], "fixture", *system[2:]))),
    ):
        Path(home, "shop.py").write_text(APP.replace("from tests.support.running import calls", "calls = []"))
        sys.path.insert(0, home)
        shop = importlib.import_module("shop")
        for program in PROGRAMS:
            with Journal(":memory:") as journal:
                with Engine(journal) as engine:
                    engine.start(shop.start(program), id="run")
                    while not engine.questions() or {run.status for run in engine.runs()} != {"suspended"}:
                        time.sleep(0.01)
                with Path(folder, f"format-1-edits-{program}.jsonl").open("wb") as file:
                    export_log(journal, file)


if __name__ == "__main__":
    write(sys.argv[1])
