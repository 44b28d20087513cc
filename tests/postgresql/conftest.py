from contextlib import ExitStack, closing

import psycopg
import pytest

from tests.support.proxy import Proxy
from tools.harness.postgres import PASSWORD, Pooler, Server, own_schema, pgbouncer, programs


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
def start_pooler(server, location):
    """Start a transaction pooler, by default in front of `server`."""
    if pgbouncer() is None:
        pytest.skip("no pooler: install pgbouncer")
    with ExitStack() as stack:
        yield lambda behind=server, **options: stack.enter_context(closing(Pooler(behind, **options)))


@pytest.fixture
def admin(server, location):
    """A superuser's connection, whose search path is the journal's schema."""
    options = f"-c search_path={location.rpartition('=')[2]}"
    with psycopg.connect(server.admin_url, autocommit=True, options=options) as connection:
        yield connection


@pytest.fixture
def no_rechecks(monkeypatch):
    """A lost ring then hangs its test."""
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 3600)
