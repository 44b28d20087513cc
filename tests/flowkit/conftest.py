import pytest

from flowkit import Engine
from flowkit.testing import TestEngine
from journal import ManualClock
from projections import verify
from projections.flows import PROJECTION
from tests.support import running


@pytest.fixture
def clock():
    return ManualClock(1_800_000_000_000)


@pytest.fixture
def open_engine(location, warm_runs):
    """Open engines on the journal at `location`. At the end they close, and the doctor must agree."""
    opened = []

    def open_engine(**options):
        opened.append(Engine(location, **{"warm_runs": warm_runs, **options}).__enter__())
        return opened[-1]

    yield open_engine
    for engine in opened:
        engine.close()
    if opened:
        with Engine(location, worker=False) as engine:
            assert verify(engine.journal, projections=[PROJECTION]).problems == []


@pytest.fixture
def engine(open_engine):
    return open_engine()


@pytest.fixture
def virtual(private_location):
    """An open engine on virtual time."""
    with TestEngine(private_location, hang_after=0.25) as engine:
        yield engine
        assert verify(engine.journal, projections=[PROJECTION]).problems == []


@pytest.fixture(autouse=True)
def nothing_noted_yet():
    running.calls.clear()
