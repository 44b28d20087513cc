"""Which tests run on which store.

A test that takes `location` runs on a SQLite file, and one that takes `open_any` on every store. Those
in `ALSO_ON_POSTGRES` run on PostgreSQL as well. With `--postgres`, all the rest run there instead.
With `--pooled`, whatever runs on PostgreSQL goes through a transaction pooler.
"""

import os

import pytest

from journal.journal import open_store

ALSO_ON_POSTGRES = (
    "tests/journal/test_processes.py",
    "tests/flowkit/test_engine.py",
    "tests/square/test_library.py",
)

# A watch that polls is woken by any topic, which these tests forbid.
NOT_WHEN_POOLED = (
    "test_an_idle_catch_sleeps_through_other_talk_and_wakes_for_its_own",
    "test_only_a_committed_ring_of_its_topic_wakes_a_watch",
)

_SERVER_URL = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption(
        "--postgres",
        action="store_true",
        help="run on PostgreSQL the tests that otherwise run on a file alone",
    )
    parser.addoption("--pooled", action="store_true", help="reach PostgreSQL through PgBouncer")


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite_only: takes `location`, and needs it to be a file")
    config.addinivalue_line("markers", "moved_to_postgres: runs there, and only with --postgres")


def pytest_generate_tests(metafunc):
    if "store_kind" in metafunc.fixturenames:
        test = metafunc.definition
        if "open_any" in metafunc.fixturenames:
            kinds = ["file", "memory", "postgres"]
        elif test.nodeid.startswith(ALSO_ON_POSTGRES):
            kinds = ["file", "postgres"]
        else:
            kinds = ["postgres"] if metafunc.config.option.postgres else ["file"]
        if kinds != ["file"] and not test.get_closest_marker("sqlite_only"):
            marks = [pytest.mark.moved_to_postgres] if kinds == ["postgres"] else []
            metafunc.parametrize("store_kind", [pytest.param(kind, marks=marks) for kind in kinds])


def pytest_collection_modifyitems(config, items):
    def is_wanted(test):
        needs_listening = config.option.pooled and test.name.startswith(NOT_WHEN_POOLED)
        return _is_moved(test) == config.option.postgres and not needs_listening

    config.hook.pytest_deselected(items=[test for test in items if not is_wanted(test)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """All of xdist's workers share one server."""
    node.workerinput["postgres"] = _server_url(node.config)


@pytest.fixture(scope="session")
def postgres_url(request):
    """A database in which tests may make schemas."""
    url = _server_url(request.config)
    if url is None:
        pytest.skip("no PostgreSQL: install its server programs, or set FLOWSQUARE_TEST_POSTGRES to a URL")
    return url


@pytest.fixture
def postgres_location(postgres_url):
    """The URL of a journal that does not exist yet. Add to its end to name another."""
    from tools.harness.postgres import own_schema

    with own_schema(postgres_url) as url:
        yield url


@pytest.fixture
def store_kind():
    return "file"


@pytest.fixture
def location(store_kind, request, tmp_path):
    """Where a test may make a journal that several processes can open."""
    if store_kind == "postgres":
        return request.getfixturevalue("postgres_location")
    return str(tmp_path / "test.journal")


@pytest.fixture
def private_location(store_kind, request):
    """Where a test may make a journal that it opens only once: in memory, unless on PostgreSQL."""
    return f"{request.getfixturevalue('postgres_location')}_own" if store_kind == "postgres" else ":memory:"


@pytest.fixture
def open_any(store_kind, location, open_journal):
    """Like `open_journal`, once for each kind of store. Handles on memory share it, and close it, as one."""
    where = open_store(":memory:", mode="create") if store_kind == "memory" else location
    return lambda **options: open_journal(where, **options)


def _is_moved(test):
    return test.get_closest_marker("moved_to_postgres") is not None


def _server_url(config):
    from tools.harness.postgres import Pooler, Server, programs

    if hasattr(config, "workerinput"):
        return config.workerinput["postgres"]
    if _SERVER_URL not in config.stash:
        url = os.environ.get("FLOWSQUARE_TEST_POSTGRES") or None
        if url is None and programs():
            server = Server()
            config.add_cleanup(server.close)
            url = server.url
            if config.option.pooled:
                pooler = Pooler(server, size=20)
                config.add_cleanup(pooler.close)
                url = pooler.url
        config.stash[_SERVER_URL] = url
    return config.stash[_SERVER_URL]
