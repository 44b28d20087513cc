"""Validators and `__post_init__` must neither change nor refuse what was recorded."""

from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, field_serializer, field_validator, model_validator
from typing_extensions import TypedDict

from flowkit import action, wait_for
from flowkit.errors import InvalidValue
from flowkit.extending import ValueCodec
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


class Stamped(BaseModel):
    issued: date

    @model_validator(mode="before")
    @classmethod
    def stamp(cls, given):
        return {**given, "issued": today[0]}


class Wrapped(BaseModel):
    issued: date | None = None
    _source: str = ""

    @model_validator(mode="wrap")
    @classmethod
    def stamp(cls, given, handler):
        made = handler(given)
        made.issued, made._source = today[0], "wrapped"
        return made

    def __repr__(self):
        return f"{self.issued} {self._source}"


def not_past(day):
    if day < today[0]:
        raise LookupError("it has expired")
    return day


@dataclass(frozen=True)
class Ticket:
    until: date
    seats: list[int] = field(default_factory=lambda: [1])

    def __post_init__(self):
        object.__setattr__(self, "seats", list(self.seats))
        not_past(self.until)


class Pass(msgspec.Struct, tag=True, rename="camel", frozen=True):
    valid_until: date

    def __post_init__(self):
        not_past(self.valid_until)


class Stub(Pass, array_like=True):
    pass


class Voucher(msgspec.Struct, tag=True):
    valid_until: date


@dataclass
class Scan:
    file: Path
    until: date

    def __post_init__(self):
        not_past(self.until)


class Seat(NamedTuple):
    row: int
    ticket: Ticket


class Terms(TypedDict):
    until: Annotated[date, AfterValidator(not_past)]


@pydantic.dataclasses.dataclass
class Permit:
    until: Annotated[date, AfterValidator(not_past)]


class Coupon(Price, extra="allow"):
    until: date
    codes: set[str] = {"a", "b", "c", "d"}
    terms: list[Terms] = []
    ticket: Ticket | None = None
    permit: Permit | None = None
    earlier: "Coupon | None" = None
    _label: str = "none"

    @field_validator("until")
    @classmethod
    def check(cls, until):
        return not_past(until)

    @model_validator(mode="after")
    def label(self):
        self._label = f"until {self.until}"
        return self

    def __repr__(self):
        return repr(
            [self.model_dump(exclude={"codes", "earlier"}), sorted(self.codes), self._label, self.earlier]
        )


class Days(
    pydantic.RootModel[
        list[Annotated[date, pydantic.BeforeValidator(lambda day: not_past(date.fromisoformat(str(day))))]]
    ]
):
    pass


DAY = date(2026, 1, 2)


def coupon(**fields):
    return Coupon(cents="2.5", until=DAY, **fields)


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
        (Stamped, Stamped),
        (list[Wrapped], lambda: [Wrapped()]),
        (Ticket, lambda: Ticket(DAY)),
        (dict[int, tuple[Ticket | None, ...]], lambda: {1: (Ticket(DAY), None)}),
        (list[Voucher | Pass | float], lambda: [Voucher(DAY), Pass(DAY), 1.5]),
        (frozenset[Stub], lambda: frozenset({Stub(DAY)})),
        (Seat, lambda: Seat(1, Ticket(DAY))),
        (Scan, lambda: Scan(Path("a"), DAY)),
        (tuple[Pass, float], lambda: (Pass(DAY), float("inf"))),
        (Permit, lambda: Permit(DAY)),
        (Coupon, lambda: coupon(terms=[{"until": DAY}], ticket=Ticket(DAY), permit=Permit(DAY), note="a")),
        (Coupon, lambda: coupon(earlier=coupon())),
        (Days, lambda: Days([DAY])),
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


class Upload(BaseModel):
    file: pydantic.FilePath
    expires: pydantic.FutureDatetime
    size: int = Field(gt=0)


def test_a_file_that_has_gone_stops_no_run(virtual, tmp_path):
    @action
    def upload() -> Upload:
        calls.append("upload")
        return Upload(file=file, expires=datetime.now(UTC) + timedelta(days=1), size=1)

    @action
    async def job() -> Path:
        made = await upload()
        await wait_for("go")
        return made.file

    (file := tmp_path / "scratch").touch()
    handle = parked(virtual.start(job()))
    file.unlink()
    virtual.signal(handle.id, "go")
    assert (handle.result(), calls) == (file, ["upload"])


def test_a_time_that_has_passed_is_recalled_and_yet_refused_from_outside():
    codec, data = ValueCodec(pydantic.FutureDatetime), b'"2001-01-01T00:00:00Z"'
    assert codec.recall(data, "it") == datetime(2001, 1, 1, tzinfo=UTC)
    with pytest.raises(InvalidValue, match="in the future"):
        codec.decode(data, "it")


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (Upload, {"file": "/gone", "expires": "2001-01-01T00:00:00Z", "size": "large"}),
        (Upload, {"file": "/gone", "expires": "2001-01-01T00:00:00Z", "size": 0}),
        (Upload, {"file": "/gone", "expires": "2001-01-01T00:00:00Z"}),
        (Upload, {"file": 7, "expires": "2001-01-01T00:00:00Z", "size": 1}),
        (Ticket, {"until": "2001-01-01", "seats": ["a"]}),
        (Ticket, {"seats": [1]}),
        (Scan, {"until": "2001-01-01"}),
        (Pass, {"type": "Voucher", "validUntil": "2001-01-01"}),
        (Pass, {"type": "Pass"}),
        (Seat, [1]),
        (Annotated[list[Ticket], msgspec.Meta(min_length=2)], [{"until": "2001-01-01"}]),
    ],
)
def test_a_record_of_another_type_is_still_declined(kind, data):
    with pytest.raises(InvalidValue, match="does not fit its type"):
        ValueCodec(kind).recall(msgspec.json.encode(data), "it")


def test_an_expired_record_gains_new_fields_and_loses_old_ones():
    data = b'{"until":"2001-01-01","cents":"2.5","gone":1}'
    assert ValueCodec(Ticket).recall(data, "it").seats == [1]
    recalled = ValueCodec(Coupon).recall(data, "it")
    assert (recalled.cents, recalled.terms, recalled._label) == (250, [], "until 2001-01-01")


def test_the_order_of_a_set_is_no_reason_to_leave_validators_out():
    class Export(BaseModel):
        columns: set[str]
        folder: Annotated[str, AfterValidator(lambda text: Path(text)), pydantic.PlainSerializer(str)]

    data = msgspec.json.encode({"columns": list("abcdefghijklmnop"), "folder": "out"})
    assert ValueCodec(Export).recall(data, "it").folder == Path("out")


def test_a_validator_may_bring_an_old_record_up_to_date():
    class Person(BaseModel):
        version: int = 2
        first: str = ""
        last: str = ""

        @model_validator(mode="before")
        @classmethod
        def upgrade(cls, given):
            if "name" in given:
                return dict(zip(("first", "last"), given["name"].split(), strict=True))
            return given

    assert ValueCodec(Person).recall(b'{"version":1,"name":"Rei Ito"}', "it") == Person(
        first="Rei", last="Ito"
    )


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
