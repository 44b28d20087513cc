"""Publications, owners and grants, which an administrator sets up around a journal."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from journal.errors import StorageFailed
from projections import Projection, backup, rebuild, verify
from tools.harness.bank import BALANCES, Deposited, balances, balances_projection, deposit
from tools.harness.postgres import Server
from tools.harness.processes import eventually

LATEST = Projection("latest", version=1, schema="CREATE TABLE latest (cents BIGINT)")


@LATEST.on(Deposited)
def keep_only_this(tx, event):
    tx.execute("DELETE FROM latest")
    tx.execute("INSERT INTO latest VALUES (?)", [event.cents])


@pytest.fixture
def publish(admin):
    yield lambda: admin.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    admin.execute("DROP PUBLICATION IF EXISTS everything")


def as_role(role, location):
    return location.replace("tests@", f"{role}@")


class TestAPublication:
    @pytest.fixture
    def without_identities(self, admin, open_journal):
        """The tables as version 0.1.0 makes them."""
        open_journal(projections=[LATEST]).close()
        for table in ("journal_head", "latest"):
            admin.execute(f"ALTER TABLE {table} REPLICA IDENTITY DEFAULT")

    def test_writes_rebuilds_prunes_and_copies_go_on(self, location, publish, open_journal):
        journal = open_journal(projections=[LATEST])
        publish()
        deposit(journal, "a", 1, 2)
        rebuild(journal)
        deposit(journal, "b", 3)
        with journal.write() as tx:
            tx.prune(["account/a"])
        journal.compact()
        assert deposit(journal, "b", 4) == 2
        assert backup(journal, f"{location}_backup").checked == ["latest"]
        assert deposit(open_journal(f"{location}_backup", projections=[LATEST]), "b", 5) == 3

    @pytest.mark.parametrize("published_first", [True, False])
    def test_an_older_journal_is_made_ready_as_it_opens(
        self, without_identities, publish, open_journal, published_first
    ):
        if published_first:
            publish()
        journal = open_journal(projections=[LATEST])
        if not published_first:
            publish()
        assert deposit(journal, "a", 1, 2) == 2

    def test_without_one_an_open_does_not_wait_for_a_snapshot(self, without_identities, open_journal):
        with open_journal(mode="read").read():
            assert deposit(open_journal(timeout=3600), "a", 1) == 1

    def test_a_role_that_cannot_make_it_ready_is_told_who_can(
        self, without_identities, location, admin, publish, open_journal
    ):
        schema = location.rpartition("=")[2]
        admin.execute(f"GRANT USAGE ON SCHEMA {schema} TO reporter")
        admin.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO reporter")
        publish()
        journal = open_journal(as_role("reporter", location))
        with pytest.raises(StorageFailed, match="open it once as the tables' owner"):
            deposit(journal, "a", 1)
        open_journal()
        assert deposit(journal, "a", 1) == 1

    def test_a_subscriber_keeps_up_across_a_rebuild(self, server, location, admin, open_journal):
        journal = open_journal(projections=[BALANCES])
        with closing(Server()) as other, psycopg.connect(other.admin_url, autocommit=True) as subscriber:
            schema = location.rpartition("=")[2]
            open_journal(location.replace(server.url, other.url), projections=[BALANCES]).close()
            admin.execute(f"CREATE PUBLICATION ours FOR TABLES IN SCHEMA {schema}")
            subscriber.execute(
                f"CREATE SUBSCRIPTION theirs CONNECTION '{server.admin_url}' PUBLICATION ours "
                "WITH (copy_data = false)"
            )
            try:
                deposit(journal, "a", 1)
                rebuild(journal)
                deposit(journal, "a", 10)
                query = f"SELECT * FROM {schema}.balances"
                eventually(lambda: subscriber.execute(query).fetchall() == [("a", 11)])
            finally:
                subscriber.execute("DROP SUBSCRIPTION theirs")
                admin.execute("DROP PUBLICATION ours")


class TestARebuildByAnAdministrator:
    ACCESS = """
    SELECT relowner::regrole::text, relrowsecurity, relforcerowsecurity,
        array(SELECT unnest(coalesce(relacl, acldefault('r', relowner)))::text ORDER BY 1),
        array(SELECT attname || attacl::text FROM pg_attribute WHERE attrelid = c.oid AND attacl IS NOT NULL),
        array(SELECT p::text FROM pg_policies p WHERE tablename = relname AND schemaname = current_schema())
    FROM pg_class c WHERE oid = %s::regclass
    """

    @pytest.fixture
    def journal(self, open_journal):
        journal = open_journal(projections=[BALANCES])
        deposit(journal, "a", 1)
        return journal

    @pytest.mark.parametrize(
        "setup",
        [
            "SELECT",
            "GRANT SELECT ON balances TO reporter WITH GRANT OPTION; GRANT INSERT ON balances TO PUBLIC",
            "GRANT SELECT (account), UPDATE (cents) ON balances TO reporter",
            "ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT SELECT ON TABLES TO reporter",
            "ALTER TABLE balances ENABLE ROW LEVEL SECURITY; GRANT SELECT ON balances TO reporter; "
            "CREATE POLICY own ON balances FOR SELECT TO reporter USING (account = current_user); "
            "CREATE POLICY small ON balances AS RESTRICTIVE WITH CHECK (cents < 100)",
        ],
        ids=["owner", "grants", "columns", "default privileges", "row security"],
    )
    def test_it_keeps_who_may_do_what(self, journal, location, admin, open_journal, setup):
        admin.execute(setup.format(schema=location.rpartition("=")[2]))
        before = admin.execute(self.ACCESS, ["balances"]).fetchall()
        rebuild(open_journal(as_role("admin", location), projections=[BALANCES]))
        assert admin.execute(self.ACCESS, ["balances"]).fetchall() == before
        deposit(journal, "a", 1)
        assert balances(journal) == {"a": 2}

    def test_a_new_table_is_for_those_who_have_the_log(self, journal, location, admin, open_journal):
        admin.execute("GRANT SELECT ON events TO reporter")
        open_journal(as_role("admin", location), projections=[LATEST])
        latest, events = (admin.execute(self.ACCESS, [table]).fetchall() for table in ("latest", "events"))
        assert latest == events
        assert deposit(open_journal(projections=[LATEST]), "a", 1) == 2

    def test_a_grant_on_a_column_goes_with_the_column(self, journal, location, admin, open_journal):
        admin.execute("GRANT SELECT (account, cents) ON balances TO reporter")
        narrower = Projection("balances", version=2, schema="CREATE TABLE balances (account TEXT)")
        open_journal(as_role("admin", location), projections=[narrower])
        assert admin.execute(self.ACCESS, ["balances"]).fetchone()[4] == ["account{reporter=r/tests}"]


def test_readers_go_on_while_a_rebuild_replays(open_journal):
    reader, seen = open_journal(projections=[BALANCES], timeout=5), []
    deposit(reader, "a", 1)
    newer = balances_projection(2, factor=10)
    with ThreadPoolExecutor(1) as pool:
        newer.on(Deposited)(lambda tx, event: seen.append(pool.submit(balances, reader).result()))
        assert (balances(open_journal(projections=[newer])), seen) == ({"a": 10}, [{"a": 1}])


def test_a_role_without_temporary_tables_still_rebuilds_and_checks(admin, open_journal):
    admin.execute("REVOKE TEMPORARY ON DATABASE journals FROM PUBLIC, tests")
    try:
        deposit(open_journal(projections=[BALANCES]), "a", 1)
        journal = open_journal(projections=[balances_projection(2, factor=10)])
        assert (balances(journal), verify(journal).checked) == ({"a": 10}, ["balances"])
    finally:
        admin.execute("GRANT TEMPORARY ON DATABASE journals TO PUBLIC, tests")
