"""Runs that 0.1.0 parked with zoned times and pydantic models finish, though it stored less of those."""

from pathlib import Path

import pytest

from flowkit import Engine, IdentityConflict
from journal import Journal
from journal.transfer import import_log
from tools.evidence.parked_values import BOOKING, CALLS, COMPLETE, EVE, Booking, book, modelled, quote, ran

RESULTS = {
    "zoned": ["2026-03-29T09:00:00+01:00", "2026-03-22T09:00:00+01:00"],
    "modelled": "2026-03-28T09:00:00+01:00",
    "in_plain_code": "https://a.example/ 2026-03-29T09:00:00+01:00",
}
OTHER_SITE = Booking(at=EVE, site="https://b.example/")


@pytest.fixture
def engine():
    ran.clear()
    with Journal(":memory:") as journal:
        with (Path(__file__).parent / "pinned" / "format-1-values.jsonl").open("rb") as file:
            import_log(file, journal)
        with Engine(journal, ids="derived", flows=[call.target for call in CALLS.values()]) as engine:
            yield engine


@pytest.mark.parametrize("id", CALLS)
def test_it_is_joined_by_its_input_finishes_and_repeats_nothing(engine, id):
    handle = engine.start(CALLS[id], id=id)
    engine.signal(id, "go")
    assert (handle.result(), ran) == (RESULTS[id], [])


def test_it_is_not_joined_by_an_input_that_had_the_same_digest(engine):
    with pytest.raises(IdentityConflict):
        engine.start(modelled(OTHER_SITE), id="modelled")


def test_a_cached_result_is_reused_only_if_it_cannot_be_another_values(engine):
    assert (engine.run(quote(COMPLETE)), ran) == ("None", [])
    sites = [engine.run(quote(booking)) for booking in (OTHER_SITE, BOOKING)]
    assert (sites, ran) == (["https://b.example/", "https://a.example/"], ["quote"] * 2)


def test_a_derived_id_finds_the_run_of_the_same_input_and_no_other(engine):
    assert (engine.run(book(BOOKING)).site, ran) == (BOOKING.site, [])
    assert (engine.run(book(OTHER_SITE)).site, ran) == (OTHER_SITE.site, ["book"])
