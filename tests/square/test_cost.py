"""What an operation reads does not depend on how long the conversation has been."""

import random

import apsw
import pytest

from journal import ManualClock
from projections import rebuild, verify
from projections import square as facts
from projections.square.events import STREAM, Ignored, Listened, Said
from projections.square.model import Act, ActivityFilter
from square import Square
from tests.support.counting import Counted, counted_sql
from tests.support.square_clock import NOW
from tools.harness.processes import output_of


@pytest.fixture
def steps():
    """Count the instructions that SQLite runs. Tracing all the time would slow the making of a history."""
    connections = []

    def steps(work):
        finished = Counted()
        for connection in connections:
            connection.trace_v2(apsw.SQLITE_TRACE_PROFILE, finished.append)
        work()
        for connection in connections:
            connection.trace_v2(0, None)
        return finished.instructions

    apsw.connection_hooks.append(connections.append)
    yield steps
    apsw.connection_hooks.pop()


def add_unrelated(square, clock, count):
    first = square.history(limit=1)[0].index + 1

    def event(index):
        if index % 10 < 2:
            return (Listened, Ignored)[index % 10](index, clock.now(), "x", "nobody")
        return Said(index, clock.now(), "x", "chatter", ("y",) if index % 10 == 2 else ())

    with square.journal.write() as tx:
        tx.append(STREAM, *map(event, range(first, first + count)))
    clock.advance(3600)


def count_says(square):
    with square.journal.read() as tx:
        return facts.activity_count(tx, ActivityFilter(kinds=["say"]))


@pytest.mark.slow
def test_rows_read_are_the_same_at_1800_and_at_180000_unrelated_activities(steps):
    clock = ManualClock(NOW)
    with Square.in_memory("Busy.", throttle=100, clock=clock) as square:
        rei, aoi, *_ = map(square.join, ["rei", "aoi", "x", "y"])

        def measure():
            work = {
                "express": lambda: [rei.express("@aoi one", reply="act/1"), rei.express("all", bell=True)],
                "express when unread": lambda: aoi.express("@rei two"),
                "status": square.status,
                "catch": lambda: [aoi.catch(from_="rei", limit=1), aoi.catch(), rei.catch(), rei.catch()],
                "history": rei.history,
                "history of one": lambda: rei.history(from_="rei", limit=2),
                "history for one": lambda: rei.history(mention="aoi", limit=2),
                "early history": lambda: rei.history(after="act/100"),
                "control": lambda: count_says(square),
            }
            return {name: steps(operation) for name, operation in work.items()}

        for _ in range(6):  # The first rounds give the two speakers more than a page of their own.
            add_unrelated(square, clock, 300)
            small = measure()
        add_unrelated(square, clock, 178_200)
        large = measure()

    assert large.pop("control") > 50 * small.pop("control")
    assert min(small.values()) > 0
    assert large == small


@pytest.mark.sqlite_only
@pytest.mark.parametrize("words", [["express", "@aoi hello"], ["catch", "--now"], ["status"]])
def test_a_short_command_loads_nothing_heavy(build, location, words):
    build("rei", "aoi")
    source = """
        import sys
        from square.cli.program import run
        assert run(sys.argv[1:]) == 0
        print(*sys.modules)
    """
    loaded = output_of(source, "--location", location, "--as", "rei", *words).splitlines()[-1].split()
    assert "square.cli.call" in loaded
    assert not {"asyncio", "flowkit", "structlog", "regex", "emoji", "square.legacy"} & set(loaded)
    unneeded = ("delivery", "guides", "reading.history", "reading.stream", "writing.leased_catch")
    assert not {f"square.{part}" for part in unneeded} & set(loaded)


def test_a_rebuild_in_batches_gives_the_rows_of_live_writes_for_few_statements():
    chance = random.Random(7)
    names = ["rei", "aoi", "Kai", "x"]
    with counted_sql() as sql, Square.in_memory("Busy.", clock=ManualClock(NOW)) as square:
        with sql.counting() as replacing_tables:
            rebuild(square.journal)
        with square.journal.write() as tx:
            for turn in range(3000):
                if turn == 300:
                    facts.reset(tx, facts.context(tx), hard_cap=None, throttle=None)
                actor, other = chance.sample(names, 2)
                earlier = chance.randrange(last + 1) if (last := facts.header(tx).last_index) >= 0 else None
                kind = chance.choices(
                    ["say", "seen", "join", "done", "listen", "ignore"], [50, 40, 4, 1, 1, 1]
                )[0]
                if kind == "seen" and earlier is not None:
                    facts.mark_seen(tx, actor, [earlier, last], tx.now)
                elif kind == "say":
                    reach, reply = chance.choice([None] * 9 + ["bell"]), chance.choice([None, earlier])
                    facts.land(
                        tx,
                        Act(
                            "say", actor, turn, body="hm", mentions=(other.upper(),), reach=reach, reply=reply
                        ),
                    )
                elif kind != "seen":
                    facts.land(
                        tx, Act(kind, actor, turn, target=other if kind in ("listen", "ignore") else None)
                    )
        assert verify(square.journal).problems == []
        with sql.counting() as rebuilding:
            rebuild(square.journal)
    assert 100 < len(rebuilding) - len(replacing_tables) < 3000
