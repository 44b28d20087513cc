from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal, NotRequired, TypedDict

import pydantic
import pytest
from playwright.sync_api import expect

from flowkit import Engine, Node, ask_json, confirm, flow, gather, prune
from journal import ManualClock
from tests.support.console_browser import held_back, press, visit
from tests.support.console_flows import approval, naming, reached
from tools.harness.processes import PATIENCE, eventually


@dataclass
class Address:
    city: str
    floor: int = 0


@dataclass
class Booking:
    day: date
    arrival: datetime
    dinner: time
    stay: timedelta
    rooms: list[int]
    extras: list[Literal["cot", "view", "parking"]]
    billing: Address | None
    delivery: Address | None
    leaving: date | None


@dataclass
class Leave:
    first: date
    reason: str

    def __post_init__(self):
        if self.first.weekday() > 4:
            raise ValueError("leave begins on a working day")


@dataclass
class Payment:
    amount: Decimal
    rate: float
    count: int


@dataclass
class Options:
    greeting: str = "Hello"
    note: str | None = "urgent"
    remark: str | None = "kind regards"
    copies: int = 3
    limit: int | None = 10
    tags: list[str] = field(default_factory=lambda: ["new"])
    is_public: bool = True
    starts: datetime = datetime(2027, 1, 15, 9, 30, 0, 123456, UTC)


class Parcel(pydantic.BaseModel):
    sent_on: date = pydantic.Field(alias="sentOn")
    weight: Decimal = Decimal("1.50")
    note: str = None


class Contact(TypedDict):
    phone: NotRequired[str]
    fax: NotRequired[str]


def asking(kind):
    @flow(version="1")
    def asking() -> Node[kind]:
        return ask_json("Fill it in.", kind)

    return asking()


def fill(page, **typed):
    for label, text in typed.items():
        page.get_by_label(label.replace("__", " / ").replace("_", " ")).fill(text)


def answer(engine, run, value, by):
    engine.answer(engine.questions(run=run.id)[0].token, value, by=by)


@pytest.mark.parametrize("address", ["questions", "run?id=both"])
def test_nothing_moves_under_the_pointer_when_someone_else_answers(page, console, engine, address):
    @flow
    def both() -> Node[tuple[bool, bool]]:
        return gather(confirm("Refund 5?"), confirm("Refund 5,000?"))

    run = reached(engine.start(both(), id="both"))
    visit(page, console.root + address)
    first, second = page.locator(".question").all()
    for card in (first, second):
        card.get_by_label("Your name").fill("Rei")
    yes = first.get_by_role("button", name="Yes")
    yes.hover()
    place = yes.bounding_box()

    answer(engine, run, False, "Aoi")

    expect(first.get_by_role("status")).to_have_text("Answered by Aoi: No")
    expect(yes).to_be_disabled()
    assert yes.bounding_box() == pytest.approx(place, abs=1)
    page.mouse.down()
    page.mouse.up()
    answer(engine, run, False, "Aoi")
    assert run.result(PATIENCE) == (False, False)
    expect(second.get_by_role("status")).to_have_text("Answered by Aoi: No")
    expect(page.locator("#why")).to_have_count(0)
    assert yes.bounding_box() == pytest.approx(place, abs=1)


def test_a_card_stays_and_says_that_it_timed_out_or_is_gone(page, console, location, engine):
    @flow
    def hurried() -> Node[bool]:
        return confirm("Now?", timeout=3600)

    gone, clock = reached(engine.start(naming("Name?"))), ManualClock(engine.journal.clock.now())
    with Engine(location, clock=clock) as later:
        reached(later.start(hurried()))
        visit(page, f"{console.root}questions")
        expect(page.locator(".standing")).to_have_text(
            ["Waits for an answer", "Waits for an answer, closes in 60 min"]
        )
        with held_back(page, "**/questions"):
            gone.cancel()
            prune(engine.journal, before=datetime.now(UTC) + timedelta(days=1))
            engine.close()
            clock.advance(timedelta(hours=2))
            eventually(lambda: later.runs(status="failed"))
    expect(page.locator(".standing")).to_have_text(["No longer open", "Timed out"])
    expect(page.locator(".question button:enabled")).to_have_count(0)


def test_whoever_loses_is_told_and_keeps_their_text(open_page, console, engine):
    run = reached(engine.start(naming("Title?")))
    quick, slow = open_page(), open_page()
    for page in (slow, quick):
        visit(page, f"{console.root}questions")
        page.locator("textarea").fill("A long answer")

    slow.keyboard.type(",")
    with held_back(quick, "**/{answer,questions}"):
        press(quick, "Send answer")
        answer(engine, run, "Mine", "Aoi")

    for page in (slow, quick):
        expect(page.locator(".standing")).to_have_text("Answered by Aoi: Mine")
    expect(quick.get_by_role("alert")).to_have_text("This question has already been answered by Aoi")
    expect(quick.locator("textarea")).to_have_value("A long answer")
    expect(slow.locator("textarea")).to_have_value("A long answer,")


def test_typing_on_after_a_card_has_closed_does_not_leave_the_page(page, console, engine):
    run = reached(engine.start(naming("Title?")))
    visit(page, f"{console.root}questions")
    page.locator("textarea").focus()
    answer(engine, run, "Mine", "Aoi")

    eventually(lambda: page.keyboard.type("a") or page.locator("textarea").is_disabled())
    page.keyboard.type(" great idea")
    page.keyboard.press("Escape")
    page.keyboard.type("gw")

    page.wait_for_url("**/workers")
    page.go_back()
    assert page.url.endswith("/questions")


def test_dates_lists_and_optional_objects_have_inputs_that_fit(open_page, console, engine):
    run, page = reached(engine.start(asking(Booking))), open_page(timezone_id="Europe/Oslo")
    visit(page, f"{console.root}questions")
    expect(page.locator(".question")).to_contain_text("your zone is Europe/Oslo")
    expect(page.get_by_label("Day")).to_have_attribute("type", "date")
    fill(page, Day="2027-01-15", Arrival="2027-03-28T02:30", Dinner="19:30", Stay="36h", Rooms="12\n14")
    fill(page, Billing__city="Oslo")
    page.get_by_label("view").check()
    press(page, "Send answer")
    expect(page.get_by_role("alert")).to_contain_text("the clocks skip or repeat in Europe/Oslo")

    fill(page, Arrival="2027-01-15T09:30")
    press(page, "Send answer")

    assert run.result(PATIENCE) == Booking(
        *(date(2027, 1, 15), datetime(2027, 1, 15, 8, 30, tzinfo=UTC), time(19, 30), timedelta(hours=36)),
        *([12, 14], ["view"], Address("Oslo"), None, None),
    )


def test_an_answer_that_a_worker_refuses_keeps_its_values_and_is_never_called_answered(
    page, console, location
):
    leave = asking(Leave)
    with Engine(location) as engine:
        reached(engine.start(leave, id="leave"))
    visit(page, f"{console.root}questions")
    fill(page, First="2027-01-16", Reason="A wedding")
    press(page, "Send answer")
    expect(page.locator(".standing")).to_have_text("Sent by Rei, for a worker to check")
    assert "answered" not in page.inner_text("body").lower()

    with Engine(location, flows=[leave.target]) as engine:
        expect(page.locator(".question")).to_contain_text("leave begins on a working day")
        for _ in range(2):
            expect(page.get_by_label("Reason")).to_have_value("A wedding")
            expect(page.get_by_label("First")).to_have_value("2027-01-16")
            page.evaluate("sessionStorage.clear()")
            page.reload()
        fill(page, First="2027-01-15")
        press(page, "Send answer")
        expect(page.locator(".standing")).to_contain_text("Answered by Rei")
        assert engine.handle("leave").result(PATIENCE) == Leave(date(2027, 1, 15), "A wedding")


def test_a_number_arrives_exactly_as_typed_or_is_refused(page, console, engine):
    run = reached(engine.start(asking(Payment)))
    visit(page, f"{console.root}questions")
    good = {"Amount": "12345678901234567.10", "Rate": "0.1", "Count": "12345678901234567891"}
    for label, text, reason in (
        ("Amount", "19,99", "not '19,99': write it without commas"),
        ("Rate", "12345678901234567.10", "cannot hold 12345678901234567.10 exactly"),
        ("Count", "1.000", "a whole number"),
        ("Count", "1_0", "not '1_0'"),
    ):
        fill(page, **good | {label: ""})
        page.get_by_label(label).press_sequentially(text)
        press(page, "Send answer")
        expect(page.get_by_role("alert")).to_contain_text(reason)
    fill(page, **good)
    page.get_by_label("Rate").click()
    page.mouse.wheel(0, -240)
    page.keyboard.press("ArrowUp")
    press(page, "Send answer")
    paid = run.result(PATIENCE)
    assert (str(paid.amount), paid.rate, paid.count) == (good["Amount"], 0.1, 12345678901234567891)


def test_defaults_are_shown_and_empty_or_none_can_be_sent(page, console, engine):
    run = reached(engine.start(asking(Options)))
    visit(page, f"{console.root}questions")
    for label, shown in {"Greeting": "Hello", "Note": "urgent", "Copies": "3", "Limit": "10"}.items():
        expect(page.get_by_label(label)).to_have_value(shown)
    expect(page.get_by_label("Yes")).to_be_checked()
    expect(page.get_by_label("Tags")).to_have_value("new")
    fill(page, Greeting="", Note="", Remark="", Limit="", Tags="")
    page.locator(".entry", has_text="Remark").get_by_label("What a blank means").select_option("empty")
    press(page, "Send answer")
    assert run.result(PATIENCE) == Options("", None, "", 3, None, [])


def test_a_model_is_asked_for_by_its_aliases_and_a_key_can_be_left_out(page, console, engine):
    runs = [reached(engine.start(asking(kind))) for kind in (Parcel, Contact)]
    visit(page, f"{console.root}questions")
    parcel, contact = page.locator(".question").all()
    fill(parcel, SentOn="2027-01-15")
    expect(parcel.get_by_label("Weight")).to_have_value("1.50")
    contact.get_by_label("What a blank means").last.select_option("empty")
    for card in (parcel, contact):
        press(card, "Send answer")
    assert [run.result(PATIENCE) for run in runs] == [Parcel(sentOn=date(2027, 1, 15)), {"fax": ""}]


def test_json_that_would_lose_digits_is_refused(page, console, engine):
    reached(engine.start(asking(Any)))
    visit(page, f"{console.root}questions")
    page.locator("textarea").fill('{"price": 12345678901234567.10}')
    press(page, "Send answer")
    expect(page.get_by_role("alert")).to_contain_text("a decimal goes in quotes")


def test_a_half_typed_answer_is_there_after_a_look_at_its_run(page, console, engine):
    reached(engine.start(naming("Title?"), id="post"))
    reached(engine.start(approval("draft")))
    visit(page, f"{console.root}questions")
    page.locator("textarea").fill("Half")
    page.get_by_role("link", name="post").click()
    expect(page.locator("#plan")).to_be_visible()
    expect(page.locator("textarea")).to_have_value("Half")


def test_a_long_context_hides_none_of_its_keys(page, console, engine):
    @flow
    def transfer() -> Node[bool]:
        return confirm("Pay?", context={"memo": "line\n" * 60, "amount": "9,000 euros"})

    reached(engine.start(transfer()))
    visit(page, f"{console.root}questions")
    page.get_by_role("button", name="Yes").scroll_into_view_if_needed()
    expect(page.get_by_text("9,000 euros")).to_be_in_viewport(ratio=1)
