"""Validators and `__post_init__` run at each reading, and must not change what was recorded."""

from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import msgspec
import pytest
from pydantic import AfterValidator, BaseModel, Field, field_serializer, field_validator, model_validator

from flowkit import action, wait_for
from tests.support.running import calls, parked

today = [date(2026, 1, 1)]


@pytest.fixture(autouse=True)
def new_year():
    today[0] = date(2026, 1, 1)


@dataclass
class Invoice:
    number: int
    issued: date = field(init=False)

    def __post_init__(self):
        self.issued = today[0]


class Receipt(msgspec.Struct, rename="camel"):
    issued_on: date | None = None

    def __post_init__(self):
        self.issued_on = today[0]


class Quote(BaseModel):
    issued: date | None = Field(None, alias="issuedOn")
    days: list[int] = []
    at: datetime | None = None

    @model_validator(mode="after")
    def stamp(self):
        self.issued, self.days = today[0], list(range(today[0].day))
        return self


class Offer(BaseModel):
    quotes: dict[str, Quote]
    day: Annotated[int, AfterValidator(lambda _: today[0].day)]


class Price(BaseModel):
    cents: int

    @field_validator("cents", mode="before")
    @classmethod
    def read(cls, given):
        return round(float(given) * 100) if isinstance(given, str) else given

    @field_serializer("cents")
    def write(self, cents):
        return f"{cents / 100}"


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (Invoice, lambda: Invoice(1)),
        (Receipt, Receipt),
        (Quote, Quote),
        (Quote, lambda: Quote(at=datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Paris")))),
        (Offer, lambda: Offer(quotes={"a": Quote()}, day=0)),
        (list[Invoice | Quote], lambda: [Invoice(1), Quote()]),
        (dict[int, Invoice], lambda: {7: Invoice(1)}),
        (Price, lambda: Price(cents="2.5")),
    ],
)
def test_a_replay_a_week_later_sees_the_recorded_fields(virtual, kind, make):
    @action(name="send")
    def send(value: kind) -> kind:
        calls.append(repr(value))
        return value

    @action(name="job")
    async def job(given: kind) -> list[str]:
        sent = await send(await send(given))
        await wait_for("go")
        return [repr(given), repr(await send(sent))]

    seen = repr(value := make())
    handle = parked(virtual.start(job(value)))
    today[0] = date(2026, 1, 8)
    virtual.signal(handle.id, "go")
    assert (handle.result(), calls) == ([seen] * 2, [seen] * 3)


def test_what_comes_from_outside_is_still_left_to_the_validators(virtual):
    @action
    async def listen() -> Invoice:
        return await wait_for("invoice", Invoice)

    handle = parked(virtual.start(listen()))
    virtual.signal(handle.id, "invoice", {"number": 1, "issued": "1999-01-01"})
    assert handle.result().issued == today[0]


def test_a_finished_run_still_gives_its_recorded_result(virtual):
    @action
    def bill() -> Invoice:
        return Invoice(1)

    virtual.run(bill(), id="run")
    today[0] = date(2026, 1, 8)
    assert virtual.handle("run").result().issued == date(2026, 1, 1)
