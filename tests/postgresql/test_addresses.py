"""URLs as people write them, and what they may lead to."""

import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from flowkit import Engine
from journal import Journal, JournalError
from journal.common.locations import shown, without_passwords
from journal.errors import Foreign, Missing, Unavailable
from square import Square, SquareError
from tools.harness.bank import deposit, positions
from tools.harness.postgres import PASSWORD


@pytest.mark.parametrize(
    "form",
    [
        lambda url: f"\ufeff{url}\r\n",
        lambda url: f"  {url} ",
        lambda url: url.replace("postgresql:", "postgres:"),
        lambda url: url.replace("postgresql:", "PostgreSQL:"),
        lambda url: url.replace("-secret", "%2Dsecret"),
        lambda url: url.replace(f":{PASSWORD}", "") + f"&password={PASSWORD}",
    ],
)
def test_each_form_of_a_url_opens_the_same_journal_and_shows_no_password(form, guarded, open_journal):
    journal = open_journal(form(guarded))
    deposit(journal, "a", 1)
    assert positions(open_journal()) == [1]
    assert journal.location.partition(":")[2] == guarded.replace(f":{PASSWORD}", "").partition(":")[2]


def test_a_password_may_come_from_the_environment(guarded, open_journal, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert deposit(open_journal(shown(guarded)), "a", 1) == 1


def test_the_environment_may_set_the_time_to_connect_unless_the_url_does(location, open_journal, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PGCONNECT_TIMEOUT", "soon")
        with pytest.raises(Unavailable, match="connect_timeout"):
            open_journal()
        assert positions(open_journal(f"{location}&connect_timeout=60")) == []


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}@{PASSWORD}"), "write @ as %40"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}/{PASSWORD}"), "write @ as %40"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}?{PASSWORD}"), "write @ as %40"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}%zz"), "write % as %25"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}\udcff"), "cannot be read"),
        (lambda url: url.replace("/journals", "/elsewhere"), "cannot be opened"),
        (lambda url: url.replace("postgresql:", "postgresql+psycopg:"), "cannot be kept at"),
        (lambda url: f"jdbc:{url}", "without quotes or a prefix"),
        (lambda url: f'"{url}"', "without quotes or a prefix"),
        (lambda url: f"{url}&schema=second", "give one schema"),
        (lambda url: f"{url}%22", "give one schema"),
        (lambda url: f"{url}&colour=red", "check its options"),
        (lambda url: f"{url}&connect_timeout=soon", "connect_timeout"),
        (Path, "not a Path"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(spoil, why, guarded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for opener in (Journal, Engine, Square.open):
        with pytest.raises((JournalError, SquareError), match=why) as refused:
            opener(spoil(guarded))
        assert PASSWORD not in "".join(traceback.format_exception(refused.value))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "text",
    [
        f"host=127.0.0.1 dbname=journals user=guarded password={PASSWORD}",
        f"\ufeff password = '{PASSWORD} x' host = 127.0.0.1\n",
        f"application_name=app host=/no/such/folder password={PASSWORD}://x",
        f'"host=127.0.0.1 sslpassword={PASSWORD}"',
        f"Host=127.0.0.1;Username=guarded;Password={PASSWORD}",
        f"postgresql://guarded@127.0.0.1/journals password={PASSWORD}",
        f"password={PASSWORD}",
        "host=127.0.0.1 dbname=journals",
        "dbname=journals",
        "service=production",
    ],
)
def test_keywords_are_not_taken_for_a_file_and_their_password_is_never_shown(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for opener in (Journal, Engine, Square.open, lambda where: Square.build(where, "A project.")):
        with pytest.raises((JournalError, SquareError), match="named by a URL") as refused:
            opener(text)
        assert PASSWORD not in "".join(traceback.format_exception(refused.value))
    assert PASSWORD not in shown(text) + without_passwords(f"No such command {text!r}.")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["user=7", "host=a.journal", "host=a/log", "a=1 b=2", "./host=a port=1"])
def test_a_file_may_have_an_equals_sign_in_its_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "host=a").mkdir()
    Journal(name).close()
    assert (tmp_path / name).is_file()


def test_a_server_that_does_not_answer_is_reported_at_once(proxy):
    proxy.vanish()
    with pytest.raises(Unavailable, match=r"cannot be opened .* check the URL and the server"):
        Journal(proxy.url, timeout=3600)


@pytest.mark.parametrize(
    ("message", "safe"),
    [
        ("No such command 'postgres://u:pw@h/d'.", "No such command 'postgres://u@h/d'."),
        ("extra (postgresql://h/d?sslpassword=pw&schema=s)", "extra (postgresql://h/d?schema=s)"),
        ("--jornal=postgresql://u:p/w@h/d is wrong", "--jornal=postgresql://... is wrong"),
        ("see https://example.com/a?b=c, or a:b@c", "see https://example.com/a?b=c, or a:b@c"),
    ],
)
def test_a_url_in_a_message_loses_its_password(message, safe):
    assert without_passwords(message) == safe


def test_schemas_of_one_database_share_neither_events_nor_a_write_lock(location, open_journal):
    one, other = open_journal(), open_journal(f"{location}-Other", timeout=0)
    with ThreadPoolExecutor(1) as pool, one.write():
        assert pool.submit(deposit, other, "a", 1).result() == 1
    assert (positions(one), positions(other)) == ([], [1])


@pytest.mark.parametrize("mode", ["read", "write"])
def test_only_create_makes_a_schema(open_journal, mode):
    for _ in range(2):
        with pytest.raises(Missing, match="does not exist"):
            open_journal(mode=mode)


def test_another_programs_schema_is_left_alone_and_an_empty_one_is_used(server, location, open_journal):
    schema = location.rpartition("=")[2]
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.events (theirs TEXT)")
        with pytest.raises(Foreign, match="another program's tables"):
            open_journal()
        connection.execute(f"DROP TABLE {schema}.events")
    assert deposit(open_journal(), "a", 1) == 1


def test_a_missing_driver_names_the_command_that_installs_it(location, monkeypatch):
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("journal.stores.postgres")]:
            patch.delitem(sys.modules, name)
        patch.setitem(sys.modules, "psycopg", None)
        with pytest.raises(Unavailable, match="needs the extra `postgres`: run "):
            Journal(location)
