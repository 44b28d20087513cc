"""What an operation reads does not depend on how long the conversation has been."""

import apsw
import pytest

from journal import ManualClock
from projections import square as facts
from projections.square.events import STREAM, Ignored, Listened, Said
from projections.square.model import ActivityFilter
from square import Square
from tests.counting import Counted
from tests.processes import output_of
from tests.square.conftest import NOW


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
    with square.journal.write() as tx:
        for index in range(first, first + count):
            if index % 10 < 2:
                tx.append(STREAM, (Listened, Ignored)[index % 10](index, tx.now, "x", "nobody"))
            else:
                tx.append(STREAM, Said(index, tx.now, "x", "chatter", ("y",) if index % 10 == 2 else ()))
    clock.advance(3600)


def count_says(square):
    with square.journal.read() as tx:
        return facts.activity_count(tx, ActivityFilter(kinds=["say"]))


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
    assert not {f"square.{part}" for part in ("delivery", "guides", "history", "stream")} & set(loaded)
