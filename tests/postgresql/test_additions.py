"""What an administrator adds to a projection's tables outlasts a rebuild, or is logged."""

from contextlib import closing

import psycopg
import pytest

from projections import Projection, rebuild, verify
from tools.harness.bank import BALANCES, balances, balances_projection, deposit
from tools.harness.postgres import Server
from tools.harness.processes import eventually

ATTACHED = """
SELECT relreplident, reloptions, obj_description(oid), col_description(oid, 2),
    array(SELECT pg_get_indexdef(indexrelid) || indisreplident FROM pg_index
        WHERE indrelid = c.oid ORDER BY 1),
    array(SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = c.oid ORDER BY 1),
    array(SELECT pg_get_triggerdef(oid) || tgenabled::text FROM pg_trigger
        WHERE tgrelid = c.oid AND NOT tgisinternal ORDER BY 1),
    array(SELECT p::text FROM pg_publication_tables p WHERE schemaname = current_schema() ORDER BY 1)
FROM pg_class c WHERE oid = 'balances'::regclass
"""
AUDIT = """
CREATE TABLE audit (account TEXT);
GRANT ALL ON audit TO tests;
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO audit VALUES (NEW.account); RETURN NEW; END';
CREATE TRIGGER noted AFTER INSERT ON balances FOR EACH ROW EXECUTE FUNCTION note();
"""


@pytest.fixture
def journal(open_journal, admin):
    journal = open_journal(projections=[BALANCES])
    deposit(journal, "a", 1)
    yield journal
    admin.execute("DROP PUBLICATION IF EXISTS listed")


def publish(admin, table="balances"):
    admin.execute(f"CREATE PUBLICATION listed FOR TABLE {table}; ALTER PUBLICATION listed OWNER TO tests")


@pytest.mark.parametrize(
    "setup",
    [
        "CREATE INDEX rich ON balances (cents DESC) WHERE account <> '?;%'",
        "CREATE INDEX ON balances ((account::jsonb ? 'key')) WHERE account = '{}'",
        "ALTER TABLE balances ADD CHECK (cents > 0), ADD UNIQUE (cents)",
        "CREATE UNIQUE INDEX one ON balances (cents); ALTER TABLE balances REPLICA IDENTITY USING INDEX one",
        "ALTER TABLE balances SET (fillfactor = 70), REPLICA IDENTITY FULL",
        "COMMENT ON TABLE balances IS 'It''s ours'; COMMENT ON COLUMN balances.cents IS 'Euro'",
        AUDIT,
        f"{AUDIT} ALTER TABLE balances DISABLE TRIGGER noted",
    ],
    ids=["index", "operator", "constraints", "identity", "settings", "comments", "trigger", "disabled"],
)
def test_an_addition_outlasts_a_rebuild_and_an_upgrade(journal, admin, open_journal, caplog, setup):
    admin.execute(setup)
    before = admin.execute(ATTACHED).fetchall()
    rebuild(journal)
    assert admin.execute(ATTACHED).fetchall() == before
    upgraded = open_journal(projections=[balances_projection(2, factor=10)])
    assert admin.execute(ATTACHED).fetchall() == before
    assert (balances(upgraded), verify(upgraded).clean, caplog.messages) == ({"a": 10}, True, [])


@pytest.mark.parametrize("listing", ["balances", "balances (account) WHERE (account <> 'b')"])
def test_a_table_keeps_its_place_in_a_publication(journal, admin, caplog, listing):
    publish(admin, listing)
    before = admin.execute(ATTACHED).fetchall()
    rebuild(journal)
    assert (admin.execute(ATTACHED).fetchall(), caplog.messages) == (before, [])


def test_a_subscriber_to_a_listed_table_gets_the_new_rows(journal, server, location, admin, open_journal):
    with closing(Server()) as other, psycopg.connect(other.admin_url, autocommit=True) as subscriber:
        open_journal(location.replace(server.url, other.url), projections=[BALANCES]).close()
        publish(admin)
        subscriber.execute(
            f"CREATE SUBSCRIPTION theirs CONNECTION '{server.admin_url}' PUBLICATION listed "
            "WITH (copy_data = false)"
        )
        try:
            deposit(journal, "b", 2)
            deposit(open_journal(projections=[balances_projection(2, factor=10)]), "c", 3)
            query = f"SELECT * FROM {location.rpartition('=')[2]}.balances ORDER BY 1"
            eventually(lambda: subscriber.execute(query).fetchall() == [("a", 10), ("b", 20), ("c", 30)])
        finally:
            subscriber.execute("DROP SUBSCRIPTION theirs")


@pytest.mark.parametrize("has_temporary_tables", [True, False])
def test_a_trigger_fires_only_for_new_events(journal, admin, has_temporary_tables):
    admin.execute(AUDIT)
    if not has_temporary_tables:
        admin.execute("REVOKE TEMPORARY ON DATABASE journals FROM PUBLIC, tests")
    try:
        rebuild(journal)
    finally:
        admin.execute("GRANT TEMPORARY ON DATABASE journals TO PUBLIC, tests")
    deposit(journal, "b", 1)
    assert admin.execute("SELECT * FROM audit").fetchall() == [("b",)]


def test_what_no_longer_fits_is_logged_and_the_rest_is_kept(journal, admin, open_journal, caplog):
    admin.execute("CREATE INDEX by_cents ON balances (cents); CREATE INDEX by_name ON balances (account)")
    [(definition,)] = admin.execute("SELECT pg_get_indexdef('by_cents'::regclass)")
    narrower = Projection("balances", version=2, schema="CREATE TABLE balances (account TEXT)")
    open_journal(projections=[narrower])
    [warning] = caplog.messages
    assert 'column "cents" does not exist' in warning
    assert warning.endswith(definition)
    indexes = "SELECT indexrelid::regclass::text FROM pg_index WHERE indrelid = 'balances'::regclass"
    assert admin.execute(indexes).fetchall() == [("by_name",)]


def test_a_publication_of_another_role_is_logged_with_the_statement_that_mends_it(journal, admin, caplog):
    admin.execute("CREATE PUBLICATION listed FOR TABLE balances")
    before = admin.execute(ATTACHED).fetchall()
    rebuild(journal)
    [warning] = caplog.messages
    assert "must be owner of publication listed" in warning
    admin.execute(warning.rpartition(": ")[2])
    assert admin.execute(ATTACHED).fetchall() == before


def test_what_only_the_old_schema_declared_goes_with_it(admin, open_journal, caplog):
    old = "CREATE TABLE balances (account TEXT UNIQUE, cents BIGINT CHECK (cents > 0));"
    old += "CREATE INDEX ON balances (cents)"
    open_journal(projections=[Projection("balances", version=1, schema=old)])
    open_journal(projections=[balances_projection(2)])
    identity, *_, indexes, constraints, _, _ = admin.execute(ATTACHED).fetchone()
    assert (identity, len(indexes), len(constraints), caplog.messages) == ("d", 1, 1, [])
