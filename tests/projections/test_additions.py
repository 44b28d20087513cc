"""Indexes and triggers added to a projection's tables in a file outlast a rebuild, or are logged."""

from contextlib import closing

import apsw
import pytest

from journal import Journal
from projections import Projection, rebuild, verify
from tools.harness.bank import BALANCES, Deposited, balances, balances_projection, deposit

ATTACHED = "SELECT sql FROM sqlite_schema WHERE type IN ('index', 'trigger') AND sql NOT NULL ORDER BY name"
NAMES = Projection("balances", version=2, schema="CREATE TABLE balances (account TEXT)")


@NAMES.on(Deposited)
def add_name(tx, event):
    tx.execute("INSERT INTO balances VALUES (?)", [event.account])


@pytest.fixture
def path(tmp_path):
    with Journal(path := tmp_path / "app.journal", projections=[BALANCES]) as journal:
        deposit(journal, "a", 1)
    run(path, "CREATE TABLE audit (note)")
    return path


def run(path, sql):
    with closing(apsw.Connection(str(path))) as connection:
        return connection.execute(sql).fetchall()


def test_they_outlast_a_rebuild_and_an_upgrade_and_fire_only_for_new_events(path, caplog):
    run(path, "CREATE INDEX rich ON Balances (cents DESC) WHERE account <> '?;'")
    run(
        path,
        "CREATE TRIGGER noted AFTER INSERT ON Balances BEGIN INSERT INTO audit VALUES (new.account); END",
    )
    before = run(path, ATTACHED)
    with Journal(path, projections=[BALANCES]) as journal:
        rebuild(journal)
    with Journal(path, projections=[balances_projection(2, factor=10)]) as journal:
        deposit(journal, "b", 2)
        assert (balances(journal), verify(journal).clean) == ({"a": 10, "b": 20}, True)
    assert (run(path, ATTACHED), run(path, "SELECT * FROM audit"), caplog.messages) == (before, [("b",)], [])


@pytest.mark.parametrize(
    "definition",
    [
        "CREATE INDEX ours ON balances (cents)",
        'CREATE UNIQUE INDEX ours ON balances ("cents")',
        "CREATE TRIGGER ours AFTER INSERT ON balances BEGIN INSERT INTO audit VALUES (new.cents); END",
        "CREATE TRIGGER ours AFTER UPDATE ON balances WHEN new.cents > 0 BEGIN SELECT 1; END",
        "CREATE TRIGGER ours AFTER DELETE ON balances BEGIN INSERT INTO audit VALUES (old.cents); END",
    ],
)
def test_one_that_no_longer_fits_is_logged_and_the_rest_are_kept(path, caplog, definition):
    run(path, f"{definition}; {(kept := 'CREATE INDEX by_name ON balances (account)')}")
    with Journal(path, projections=[NAMES]) as journal:
        deposit(journal, "b", 2)
    [warning] = caplog.messages
    assert "no such column" in warning
    assert warning.endswith(definition)
    assert run(path, ATTACHED) == [(kept,)]


def test_one_on_a_table_that_is_gone_is_logged(path, caplog):
    run(path, definition := "CREATE INDEX ours ON balances (cents)")
    Journal(path, projections=[Projection("balances", version=2, schema="CREATE TABLE b (a TEXT)")]).close()
    [warning] = caplog.messages
    assert warning.endswith(definition)


def test_a_schema_may_take_an_index_over_and_later_drop_it(path, caplog):
    run(path, index := "CREATE INDEX ours ON balances (account)")
    for version, indexes in ((2, [index]), (3, [])):
        schema = "; ".join(["CREATE TABLE balances (account TEXT)", *indexes])
        Journal(path, projections=[Projection("balances", version=version, schema=schema)]).close()
        assert ([sql for (sql,) in run(path, ATTACHED)], caplog.messages) == (indexes, [])
