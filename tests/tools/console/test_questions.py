from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest

from flowkit import Node, ask, ask_json, confirm, flow, gather, select
from journal_tools.ui import questions
from projections.flows.events import QuestionAnswered
from tests.support.console_flows import reached
from tools.harness.processes import eventually


@dataclass
class Address:
    city: str
    floor: int | None


@dataclass
class Refund:
    amount: float
    reason: Literal["damaged", "late"]
    notify: bool
    items: list[str]
    address: Address
    note: str = "none"

    def __post_init__(self):
        if self.amount <= 0:
            raise ValueError("the amount must be positive")


@pytest.fixture
def posed(engine, console):
    """Start a run that asks a question, and give it with the page and the hidden fields of its form."""

    def posed(question, result=Any):
        @flow(version="1")
        def asking() -> Node[result]:
            return question()

        run = reached(engine.start(asking()))
        page = console.page("questions")
        return run, page, page.hidden("main")

    return posed


@pytest.mark.parametrize(
    ("question", "widget", "refused", "reason", "typed", "answer"),
    [
        (lambda: ask("Title?"), "textarea", " \r\n", "blank", " One\r\ntwo ✓", " One\ntwo ✓"),
        (lambda: ask("Title?"), "textarea", "x" * 131_073, "longer than", "+&=%", "+&=%"),
        (lambda: confirm("Go?"), "button", "", "choose one", "1", False),
        (lambda: select("Where?", ["eu", " us\n"]), "input", "2", "no such choice", "1", " us\n"),
        (lambda: select("Which?", list("abcdefghij")), "select", "-1", "no such choice", "9", "j"),
        (lambda: ask_json("How many?", int), "input", "1.5", "whole number", " 12.0 ", 12),
        (lambda: ask_json("How much?", float), "input", "1,5", "such as 1200 or 0.5", "1e3", 1000.0),
        (lambda: ask_json("How much?", float), "input", "nan", "a number", "-0.5", -0.5),
        (lambda: ask_json("Sizes?", list[int]), "textarea", "1\r\n2, 3", "line 2", "1\r\n\r\n2", [1, 2]),
        (lambda: ask_json("Data?", {}), "textarea", "{'a': 1}", "not JSON", '\ufeff{"a": null}', {"a": None}),
        (lambda: ask_json("Data?", {}), "textarea", '{"a": 1, "a": 2}', "twice", '{"a": 2}', {"a": 2}),
        (lambda: ask_json("Data?", {}), "textarea", "[" * 100_000, "not JSON", "null", None),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_each_kind_has_a_form_that_checks_before_it_sends(
    console, engine, posed, question, widget, refused, reason, typed, answer
):
    run, page, form = posed(question)
    assert "input0" in [each.get("name") for each in page.all(widget)]
    assert reason in console.refusal("answer", form, input0=refused, by="rei")
    assert "give your name" in console.refusal("answer", form, input0=typed)

    assert console.post("answer", form, input0=typed, by="Zoë") == "Answered as Zoë."

    assert run.result() == answer
    assert [each.event.by for each in engine.journal.events(types=[QuestionAnswered])] == ["Zoë"]
    assert "by Zoë" in console.page("questions")["answered"]
    assert "already been answered by Zoë" in console.refusal("answer", form, input0=typed, by="rei")


def test_an_object_gets_an_input_for_each_field_and_a_workers_refusal_is_shown(console, engine, posed):
    run, page, form = posed(lambda: ask_json("Refund?", Refund), Refund)
    assert "Address / city" in page["main"]
    typed = {f"input{n}": text for n, text in enumerate(("-4", "1", "0", "mug\r\n\r\n plate ", "Oslo"))}
    typed |= {"by": "rei", "input6": "none"}
    assert "address / city is blank" in console.refusal("answer", form, **typed | {"input4": ""})

    console.post("answer", form, **typed)

    eventually(engine.questions)
    page = console.page("questions")
    assert "attempt 2 of 10" in page["main"]
    assert "the amount must be positive" in page["main"]
    assert '"city": "Oslo"' in page["main"]
    assert "answered" not in page
    assert [each["value"] for each in page.all("input") if each["name"] == "by"] == ["rei"]
    console.post("answer", page.hidden("main"), **typed | {"input0": "4.5"})
    assert run.result() == Refund(4.5, "late", True, ["mug", "plate"], Address("Oslo", None))


def test_a_question_that_has_closed_takes_no_answer(console, posed):
    run, _, form = posed(lambda: ask("Title?"))
    run.cancel()
    reached(run, "cancelled")
    assert "has closed" in console.refusal("answer", form, input0="late", by="rei")
    assert "not one of ours" in console.refusal("answer", question="junk", input0="x", by="rei")
    assert "Nothing waits" in console.page("questions")["main"]


def test_the_inbox_is_counted_and_paged(console, posed):
    total = questions.PAGE_SIZE + 2
    run, first, _ = posed(lambda: gather(ask(f"Name {number}?") for number in range(total)))
    second = console.page(first.links("pages")[-1])
    assert (len(first.all("article")), len(second.all("article"))) == (questions.PAGE_SIZE, 2)
    assert f"Questions {questions.MOST_COUNTED}+" in first["top"]
    assert console.page("run", id=run.id)["more"] == "All of its questions"


def test_a_fields_description_and_bounds_are_shown_and_kept_to(console, posed):
    class Claim(pydantic.BaseModel):
        amount: Decimal = pydantic.Field(gt=0, le=Decimal("99.90"), description="In euros")
        day: date = pydantic.Field(default_factory=date.today)

    run, page, form = posed(lambda: ask_json("Claim?", Claim), Claim)
    assert "Amount more than 0 and at most 99.90 In euros" in page["main"]
    assert [each["type"] for each in page.all("input") if each["name"] == "input1"] == ["date"]
    assert "must be more than 0" in console.refusal("answer", form, input0="0", by="rei")
    console.post("answer", form, input0="99.90", by="rei")
    assert run.result().amount == Decimal("99.90")


def test_lists_and_decimals_arrive_as_they_were_typed_and_choices_can_be_told_apart(console, posed):
    @dataclass
    class Order:
        size: Literal[1, "1"]
        code: Literal["a", " a"]
        counts: list[Annotated[int, msgspec.Meta(ge=1)]]
        prices: dict[str, Decimal]
        tags: list[str] = field(default_factory=lambda: ["", " c", "d\ne"])

    run, page, form = posed(lambda: ask_json("Order?", Order), Order)
    assert 'Size 1 "1" Code "a" " a"' in page["main"]
    assert "Tags JSON" in page["main"]
    texts = ("1", "1", "2", '{"mug": 19.90}', r'["", " c", "d\ne", "f"]')
    typed = {f"input{number}": text for number, text in enumerate(texts)} | {"by": "rei"}
    assert "must be at least 1" in console.refusal("answer", form, **typed | {"input2": "2\n0"})
    console.post("answer", form, **typed)
    assert repr(run.result()) == repr(
        Order("1", " a", [2], {"mug": Decimal("19.90")}, ["", " c", "d\ne", "f"])
    )
