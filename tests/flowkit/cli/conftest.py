import signal
import sys
from pathlib import Path

import pytest

from tests.support.flowkit_command import APP, Command


@pytest.fixture
def flowkit(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLOWKIT_JOURNAL", location)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("app.py").write_text(APP)
    on_terminate = signal.getsignal(signal.SIGTERM)
    yield Command(location)
    signal.signal(signal.SIGTERM, on_terminate)
