"""Runs with values of which 0.1.0 stored only a part. It wrote the pinned file, by running this module.

So this uses only what 0.1.0 had. Under any later version, `write` would not give the same file.
"""

import os
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch
from zoneinfo import ZoneInfo

from pydantic import BaseModel, HttpUrl, JsonValue
from typing_extensions import TypedDict

from flowkit import Engine, Node, action, done, flow, wait_for
from journal import Journal
from journal.transfer import export_log

EVE = datetime(2026, 3, 28, 9, tzinfo=ZoneInfo("Europe/Paris"))
ran = []


class Extras(TypedDict):
    late: bool


class Booking(BaseModel):
    at: datetime
    site: HttpUrl | None = None
    price: float = 0
    extras: Extras | None = None
    notes: JsonValue = None


BOOKING = Booking(at=EVE, site="https://a.example/")
COMPLETE = Booking(at=EVE.astimezone(UTC), site=None, price=1, extras=None, notes=None)
"""0.1.0 lost nothing of this one."""


@action
def day_after(at: datetime) -> datetime:
    ran.append("day_after")
    return at + timedelta(days=1)


@action
def book(booking: Booking) -> Booking:
    ran.append("book")
    return booking


@action(cache=True)
def quote(booking: Booking) -> str:
    ran.append("quote")
    return str(booking.site)


@flow
def zoned(at: datetime) -> Node[list[str]]:
    given, literal = day_after(at), day_after(EVE - timedelta(days=7))
    both = done([given.output, literal.output]).map(lambda times: [at.isoformat() for at in times])
    return both.then(wait_for("go")).then(both)


@flow
def modelled(booking: Booking) -> Node[str]:
    booked = book(booking).then(book(Booking(at=EVE)))
    return booked.then(wait_for("go")).then(booked.map(lambda booking: booking.at.isoformat()))


@action
async def in_plain_code(booking: Booking) -> str:
    booked = await book(Booking(at=await day_after(EVE), site=booking.site))
    await wait_for("go")
    return f"{booked.site} {booked.at.isoformat()}"


CALLS = {"zoned": zoned(EVE), "modelled": modelled(BOOKING), "in_plain_code": in_plain_code(BOOKING)}


def write(path):
    system = os.uname()
    with (
        patch("os.uname", lambda: os.uname_result((system[0], "fixture", *system[2:]))),
        Journal(":memory:") as journal,
    ):
        with Engine(journal, ids="derived") as engine:
            engine.run(book(BOOKING))
            for booking in (BOOKING, COMPLETE):
                engine.run(quote(booking), id=f"quote {booking.price}")
            for id, call in CALLS.items():
                handle = engine.start(call, id=id)
                while handle.status() != "suspended":
                    time.sleep(0.01)
        with Path(path).open("wb") as file:
            export_log(journal, file)


if __name__ == "__main__":
    write(sys.argv[1])
