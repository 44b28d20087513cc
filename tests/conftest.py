import os
from pathlib import Path

import hypothesis
import pytest

from journal import Journal

pytest_plugins = ["tests.support.stores"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

HOST_VARIABLES = ("CLAUDE", "CODEX", "OPENCODE", "PI_", "PASEO", "SQUARE_", "FLOWKIT_", "XDG_")


@pytest.fixture(autouse=True, scope="session")
def apart_from_agent_hosts(tmp_path_factory):
    """No test sees the home folder or the agent session of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(HOST_VARIABLES)]:
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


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
