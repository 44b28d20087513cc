from contextlib import closing

import pytest

from tests.postgres import PASSWORD, Server, own_schema, programs
from tests.postgresql.proxy import Proxy


@pytest.fixture(scope="session")
def server():
    """A server that no other test is using, so that it may be stopped."""
    if programs() is None:
        pytest.skip("no PostgreSQL to stop and start: install its server programs")
    with closing(Server()) as server:
        yield server


@pytest.fixture
def location(server):
    with own_schema(server.url) as url:
        yield url


@pytest.fixture
def guarded(location):
    """The same journal, for a role that must give its password."""
    return location.replace("tests@", f"guarded:{PASSWORD}@")


@pytest.fixture
def proxy(server, location):
    """A way to the journal at `location` that can be watched and cut."""
    with closing(Proxy(location, server.port)) as proxy:
        yield proxy


@pytest.fixture
def no_rechecks(monkeypatch):
    """A lost ring then hangs its test."""
    monkeypatch.setattr("journal.watch.RECHECK_SECONDS", 3600)
