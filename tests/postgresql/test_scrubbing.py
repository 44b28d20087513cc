"""What an erasure leaves in the server's own files."""

from flowkit import Engine
from journal import Journal
from tests.support.running import note
from tools.harness.processes import eventually

ADA = {"customer": "ada-lovelace"}


def table_files(admin):
    """Read the file of every table, index and TOAST table of the journal."""
    admin.execute("CHECKPOINT")
    files = admin.execute(
        "SELECT pg_read_binary_file(pg_relation_filepath(part)) FROM pg_class, "
        "unnest(ARRAY[oid, reltoastrelid]) AS part "
        "WHERE relnamespace = current_schema()::regnamespace AND part <> 0"
    )
    return b"".join(data for (data,) in files)


def test_the_tables_files_lose_every_byte_once_no_older_transaction_is_open(location, admin):
    with Journal(location, timeout=1) as journal, Engine(journal) as engine:
        engine.run(note("ada-lovelace " * 1000), labels=ADA)
        engine.run(note("bob-babbage"))
        with admin.transaction():  # It reads none of our tables, and holds their old rows all the same.
            admin.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            admin.execute("SELECT 1")
            first = engine.select(labels=ADA).erase()
            journal.compact()
        assert (len(first.erased), first.scrubbed) == (1, False)
        assert b"ada-lovelace" in table_files(admin)
        eventually(lambda: engine.select(labels=ADA).erase().scrubbed)
        assert b"ada-lovelace" not in table_files(admin)
        assert b"bob-babbage" in table_files(admin)


def test_a_role_that_does_not_own_the_tables_is_told_that_they_were_not_scrubbed(location, admin):
    with Engine(location) as engine:
        engine.run(note("ada-lovelace"), labels=ADA)
    schema = location.rpartition("=")[2]
    admin.execute(f'GRANT USAGE ON SCHEMA "{schema}" TO reporter')
    admin.execute(f'GRANT ALL ON ALL TABLES IN SCHEMA "{schema}" TO reporter')
    with Engine(location.replace("tests@", "reporter@"), worker=False) as engine:
        report = engine.select(labels=ADA).erase()
    assert (len(report.erased), report.scrubbed) == (1, False)
