"""The typed reads of a square that a program of its own may make."""

import pytest

from journal import Journal
from projections import square as reads
from projections.square.model import ActivityFilter, DirectedFilter, Headcount
from square import Square


@pytest.fixture
def square(location):
    with Square.build(location, "We ship today.") as square:
        for name in ("rei", "aoi", "kai"):
            square.join(name)
        yield square


def test_a_journal_says_whether_it_holds_a_square(square):
    with Journal(":memory:") as empty, empty.read() as none, square.journal.read() as tx:
        assert (reads.is_built(none), reads.is_built(tx)) == (False, True)


def test_activities_are_read_without_their_text(square):
    for number in range(3):
        square.participant("rei").express(f"@aoi number {number}")
    with square.journal.read() as tx:
        page = reads.activity_heads(tx, ActivityFilter(kinds=["say"]), newest=True, limit=2)
        assert [head.index for head in page.items] == [4, 5]
        assert (reads.activity_head(tx, 5), reads.activity_head(tx, 6)) == (page.items[1], None)
        assert reads.context_indexes(tx, [1, 5, 9], before=1, after=1) == [0, 1, 2, 4, 5]
        assert reads.recent_say_times(tx, 0, 2) == [head.at for head in page.items]
        assert reads.recent_say_times(tx, 0, 2, actor="aoi") == []


def test_the_roster_and_whom_a_say_reached(square):
    square.participant("kai").listen("rei")
    square.participant("rei").express("@aoi ready?")
    square.participant("kai").done()
    with square.journal.read() as tx:
        assert reads.headcount(tx) == Headcount(3, 2, 1)
        assert [reads.directed_count(tx, name, DirectedFilter()) for name in ("rei", "aoi", "kai")] == [
            0,
            1,
            1,
        ]
        assert (reads.directed_at(tx, "aoi", 4).index, reads.directed_at(tx, "aoi", 3)) == (4, None)


def test_who_listens_to_a_name(square):
    square.participant("kai").listen("rei")
    with square.journal.read() as tx:
        assert [fact.listener for fact in reads.incoming_attention(tx, "rei")] == ["kai"]
        assert reads.incoming_attention(tx, "kai") == []
