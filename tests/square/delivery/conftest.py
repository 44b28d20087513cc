"""A machine with no agent host on it: its own home folder, and a PATH that holds only stand-ins."""

import os

import pytest

from square import Square
from square.delivery.ledger import Ledger, ledger_path
from tests.support.agent_hosts import CODEX, Agent, Program


@pytest.fixture(autouse=True)
def home(location, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    # However loaded the machine is, nothing may time out unless a test means it to.
    monkeypatch.setenv("SQUARE_CODEX_HOOK_BUDGET_MS", "170000")
    monkeypatch.setenv("SQUARE_NOTIFY_DELIVERY_WAIT_MS", "60000")
    monkeypatch.setattr("square.hosts.hooks._LOCK_TIMEOUT_SECONDS", 60)
    return tmp_path


@pytest.fixture
def agent(cli):
    """Start a session, and join under a name from its shell."""

    def agent(host, name=None, id=None):
        started = Agent(cli, host, id or f"{host}-{name}")
        if name is not None:
            ran = started.run("--as", name, "join")
            assert ran.code == 0, ran.err
        return started

    return agent


@pytest.fixture
def codex(home):
    return Program("codex").does(CODEX)


@pytest.fixture
def ledger(home, clock):
    with Ledger(ledger_path(os.environ), clock=clock) as ledger:
        yield ledger


@pytest.fixture
def public(home, clock):
    """The square that every session in the test's folder joins."""
    (home / ".square").mkdir(exist_ok=True)
    with Square.build(home / ".square" / "PUBLIC.square", "Everyone.", clock=clock) as square:
        yield square
