import gc
import os
from functools import partialmethod
from pathlib import Path

import hypothesis
import pytest
import structlog

from journal import Journal

pytest_plugins = ["tests.support.stores"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

HOST_VARIABLES = ("CLAUDE", "CODEX", "OPENCODE", "PI_", "PASEO", "SQUARE_", "FLOWKIT_", "XDG_")
SLOW_PATHS = ("faults", "flowkit/test_processes.py", "integrations", "postgresql", "tools/console/browser")


@pytest.fixture(autouse=True, scope="session")
def apart_from_agent_hosts(tmp_path_factory):
    """No test sees the home folder or the agent session of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(HOST_VARIABLES)]:
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def _log_through_logging():
    """`capture_logs` leaves structlog configured, and the engine would go on logging through it."""
    structlog.reset_defaults()


def pytest_addoption(parser):
    parser.addoption(
        "--warm", action="store_true", help="keep parked runs warm; tests that need a replay then fail"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Keep the garbage collector off the libraries that the tests import, which would cost a tenth more."""
    # Hypothesis asks the collector what holds its own generator, and the holder is then frozen.
    session.config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
        gc.collect()
        gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_on_postgres = "postgres_url" in item.fixturenames or "postgres" in item.name.partition("[")[2]
        if is_on_postgres or any(
            item.path.is_relative_to(Path(__file__).parent / each) for each in SLOW_PATHS
        ):
            item.add_marker("slow")


@pytest.fixture
def warm_runs(request):
    """A run that stayed warm would hide what only a replay shows."""
    return 1000 if request.config.option.warm else 0


@pytest.fixture(autouse=True)
def _warm_if_asked(request, monkeypatch):
    if request.config.option.warm:
        from flowkit.testing import TestEngine

        monkeypatch.setattr(TestEngine, "__init__", partialmethod(TestEngine.__init__, warm_runs=1000))


@pytest.fixture
def open_journal(location):
    """Open the journal at `location`, as often as the test likes, and close each at the end."""
    opened = []

    def open_journal(where=location, **options):
        opened.append(Journal(where, **options))
        return opened[-1]

    yield open_journal
    for journal in opened:
        journal.close()


@pytest.fixture(scope="session")
def reference_data():
    """The folder that holds the original systems' outputs."""
    folder = Path(os.environ.get("FLOWSQUARE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no reference data at {folder}: set FLOWSQUARE_DATA")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skipped test. {report.longrepr[2]}"
    return report
