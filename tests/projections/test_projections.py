"""Keeping tables current, checking them, and pruning under them."""

from contextlib import suppress

import pytest

from journal import Journal, Pruned
from journal.errors import BadDefinition, BadStatement, Damaged, ReadOnly, TooNew
from projections import Projection, rebuild, replay, verify
from tools.harness.bank import BALANCES, Deposited, Noted, balances, balances_projection, deposit, positions


@pytest.fixture
def journal(open_any):
    journal = open_any(projections=[BALANCES])
    for account in "abab":
        deposit(journal, account, 1)
    return journal


def spoil(journal, sql):
    with journal.write() as tx:
        tx.session.execute(sql)


def test_an_open_journal_catches_up_on_what_a_stranger_appended(journal, open_any):
    deposit(open_any(), "a", 10)
    assert verify(open_any(), projections=[BALANCES]).clean
    with pytest.raises(ReadOnly, match="out of date"):
        open_any(mode="read").attach(projections=[BALANCES])
    assert balances(journal) == {"a": 12, "b": 2}


def test_a_higher_version_is_rebuilt_and_older_code_then_refuses(journal, open_any):
    assert balances(open_any(projections=[balances_projection(2, factor=10)])) == {"a": 20, "b": 20}
    with pytest.raises(TooNew, match="version 2"):
        balances(journal)


def test_a_changed_definition_needs_a_new_version(journal, open_any):
    with pytest.raises(BadDefinition, match="raise its version to 2"):
        open_any(projections=[Projection("balances", version=1, schema="CREATE TABLE balances (x TEXT)")])


@pytest.mark.parametrize(
    "schema",
    [
        "CREATE TABLE t (x REAL)",
        "CREATE TABLE events (x TEXT)",
        "DROP TABLE t",
        'CREATE TABLE "order" (x TEXT)',
        "CREATE TABLE main.t (x TEXT)",
    ],
)
def test_a_schema_outside_the_rules_is_refused(schema):
    with pytest.raises(BadDefinition):
        Projection("bad", version=1, schema=schema)


def test_odd_names_of_columns_do_not_move_where_a_schema_is_cut():
    tables = ['CREATE TABLE a (İİİ TEXT, "it\'s -- b" TEXT)', "CREATE TABLE b (x TEXT)"]
    assert Projection("odd", version=1, schema="; ".join(tables)).statements == tuple(tables)


def buffered_totals(flushed):
    totals = Projection("totals", version=1, schema="CREATE TABLE totals (position BIGINT PRIMARY KEY)")

    class Positions(list):
        def __init__(self, tx):
            self.tx = tx

        def flush(self):
            flushed.append(len(self))
            self.tx.execute_many("INSERT INTO totals VALUES (?)", self)

    totals.on(Deposited)(lambda tx, event: tx.buffer(Positions).append((tx.record.position,)))
    totals.on(Noted)(lambda tx, event: tx.buffer(Positions).append((1,)))
    return totals


def test_a_buffer_is_flushed_for_each_append_and_for_each_batch_of_a_rebuild(open_any):
    flushed = []
    journal = open_any(projections=[buffered_totals(flushed)])
    with journal.write() as tx:
        for _ in range(700):
            tx.append("s", *[Deposited("a", 1)] * 3)
        assert tx.execute("SELECT count(*) FROM totals") == [(2100,)]
    assert flushed == [3] * 700
    flushed.clear()
    rebuild(journal)
    assert flushed == [1000, 1000, 100]
    assert verify(journal).clean


def test_a_buffer_that_cannot_be_flushed_fails_the_whole_commit(open_any):
    journal = open_any(projections=[buffered_totals([])])
    with pytest.raises(BadStatement), journal.write() as tx, suppress(BadStatement):
        tx.append("s", Deposited("a", 1), Noted())
    assert positions(journal) == []


@pytest.mark.parametrize("count", [5, 70])
def test_execute_many_stores_every_row_or_refuses_them_all(open_any, count):
    rows = [(n, n) for n in range(count)]
    pairs = Projection("pairs", version=1, schema="CREATE TABLE pairs (a BIGINT, b BIGINT)")
    insert = "INSERT INTO pairs VALUES (?, ?)"
    pairs.on(Deposited)(lambda tx, event: tx.execute_many(f"{insert} RETURNING a", rows))
    pairs.on(Noted)(lambda tx, event: tx.execute_many(insert, [(1,), (2, 3, 4), *rows]))
    journal = open_any(projections=[pairs])
    deposit(journal, "a", 1)
    with pytest.raises(BadStatement), journal.write() as tx:
        tx.append("s", Noted())
    with journal.read() as tx:
        assert tx.execute("SELECT a, b FROM pairs ORDER BY a") == rows


def test_a_handler_that_writes_anothers_table_fails_the_whole_commit(journal):
    thief = Projection("thief", version=1, schema="CREATE TABLE loot (x TEXT)")
    thief.on(Noted)(lambda tx, event: tx.execute("DELETE FROM balances"))
    journal.attach(projections=[thief])
    with pytest.raises(BadStatement, match="only its own tables"), journal.write() as tx:
        tx.append("s", Deposited("a", 1), Noted())
    assert balances(journal) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("sql", "key"),
    [
        ("UPDATE balances SET cents = 9 WHERE account = 'b'", {"account": "b"}),
        ("DELETE FROM balances WHERE account = 'a'", {"account": "a"}),
        ("INSERT INTO balances VALUES ('c', 1)", {"account": "c"}),
        ("DROP TABLE balances", None),
    ],
)
def test_the_doctor_names_a_bad_row_and_rebuild_mends_it(journal, sql, key):
    spoil(journal, sql)
    assert [(problem.table, problem.key) for problem in verify(journal).problems] == [("balances", key)]
    rebuild(journal)
    assert verify(journal).clean


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM seen WHERE name LIKE 'a%'",
        "SELECT name FROM seen ORDER BY cents LIMIT 1",
        "SELECT name FROM seen ORDER BY cents DESC LIMIT 1",
        "SELECT CAST(max(cents) / 4.0 AS BIGINT) FROM seen",
        "SELECT substr(name, -1) FROM seen ORDER BY name LIMIT 1",
    ],
)
def test_sql_that_differs_between_stores_gives_the_same_rows_live_and_replayed(open_any, query):
    schema = "CREATE TABLE seen (name TEXT, cents BIGINT); CREATE TABLE answers (at BIGINT, answer TEXT)"
    asking = Projection("asking", version=1, schema=schema)

    @asking.on(Deposited)
    def ask(tx, event):
        tx.execute("INSERT INTO seen VALUES (?, ?)", (event.account, event.cents or None))
        tx.execute("INSERT INTO answers VALUES (?, ?)", (tx.record.position, repr(tx.execute(query))))

    def answers():
        with journal.read() as tx:
            return tx.execute("SELECT * FROM answers ORDER BY at")

    journal = open_any(projections=[asking])
    for account, cents in [("ann", 7), ("Abe", 0), ("bo", 3)]:
        deposit(journal, account, cents)
    live, report = answers(), verify(journal)
    assert (report.checked, report.problems) == (["asking"], [])
    rebuild(journal)
    assert answers() == live


def test_the_doctor_names_a_projection_whose_last_write_fails_in_a_replay(open_any):
    fickle = Projection("fickle", version=1, schema="CREATE TABLE once (cents BIGINT NOT NULL)")
    amounts = [None, 1]
    fickle.on(Deposited)(lambda tx, event: tx.execute("INSERT INTO once VALUES (?)", [amounts.pop()]))
    journal = open_any(projections=[fickle])
    deposit(journal, "a", 1)
    [problem] = verify(journal).problems
    assert "'fickle' cannot be replayed" in str(problem)


def test_tables_with_a_deferred_foreign_key_are_rebuilt_twice_in_a_transaction(open_any):
    schema = (
        "CREATE TABLE parents (id BIGINT PRIMARY KEY);"
        "CREATE TABLE children (parent BIGINT REFERENCES parents DEFERRABLE INITIALLY DEFERRED)"
    )
    family = Projection("family", version=1, schema=schema)

    @family.on(Deposited)
    def add(tx, event):
        for table in ("children", "parents"):
            tx.execute(f"INSERT INTO {table} VALUES (?)", [event.cents])

    journal = open_any(projections=[family])
    with journal.write() as tx:
        for cents in (1, 2):
            tx.append("s", Deposited("a", cents))
            tx.rebuild(family)
        assert tx.execute("SELECT parent FROM children ORDER BY parent") == [(1,), (2,)]
    assert verify(journal).clean


@pytest.mark.parametrize("position", [1, 3, 4])
@pytest.mark.parametrize("sql", ["DELETE FROM events", "UPDATE events SET at = 1"])
def test_the_doctor_names_a_bad_event_and_rebuild_refuses(journal, sql, position):
    spoil(journal, f"{sql} WHERE position = {position}")
    assert [problem.position for problem in verify(journal).problems] == [position]
    with pytest.raises(Damaged, match=f"position {position}"):
        rebuild(journal)


def test_pruned_positions_are_not_lost_ones_and_are_never_reused(journal, monkeypatch):
    monkeypatch.setattr("journal.core.pruning.RANGES_PER_EVENT", 1)
    with journal.write() as tx:
        assert tx.prune(["account/b", "account/b", "absent"]) == 2
    assert [record.event for record in journal.events(after=3)] == [Pruned([(2, 2)]), Pruned([(4, 4)])]
    assert (positions(journal), balances(journal)) == ([1, 3, 5, 6], {"a": 2})
    assert verify(journal).clean
    spoil(journal, "DELETE FROM events WHERE position = 3")
    assert [str(problem) for problem in verify(journal).problems] == ["the event at position 3 is missing"]


def test_a_prune_without_a_projections_code_has_it_rebuilt_later(journal, open_any):
    with open_any().write() as tx:
        tx.prune(["account/a"])
    assert list(verify(open_any(), projections=[BALANCES]).unchecked) == ["balances"]
    assert balances(journal) == {"b": 2}


def test_a_tidied_projection_is_left_to_its_owner(journal):
    with journal.write() as tx:
        tx.prune(["account/a"], tidied=[BALANCES])
    assert balances(journal) == {"a": 2, "b": 2}


def test_a_replay_to_before_a_prune_accounts_for_its_gaps(journal):
    with journal.write() as tx:
        tx.prune(["account/a"])
    with Journal(":memory:", projections=[BALANCES]) as past:
        assert replay(journal, past, to=4).pruned_later == 2
        assert (balances(past), verify(past).clean) == ({"b": 2}, True)
