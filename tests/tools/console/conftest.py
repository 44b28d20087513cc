import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn

from flowkit import Engine
from journal import Journal
from journal_tools.ui import rounds
from journal_tools.ui.app import application
from journal_tools.ui.console import Console
from square import Square
from tests.support.console_client import Client
from tools.harness.processes import PATIENCE


@pytest.fixture
def engine(location):
    with Engine(location) as engine:
        yield engine


@pytest.fixture
def square(location):
    with Square.build(location, "We ship today.") as square:
        yield square


@pytest.fixture
def may_read(monkeypatch):
    """Reading a run takes until this event is set."""
    event, read = threading.Event(), rounds.read
    monkeypatch.setattr(rounds, "read", lambda *arguments: event.wait(PATIENCE) and read(*arguments))
    return event


@pytest.fixture
def console(location):
    """A client of a console on its own connection to the journal. A thread starts sooner than the command."""
    with ExitStack() as stack:
        served = stack.enter_context(Console(stack.enter_context(Journal(location)), read_only=False))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = uvicorn.Config(application(served, "token"), lifespan="off", ws="none", log_config=None)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}/token/")
        server.should_exit = True
        thread.join()
