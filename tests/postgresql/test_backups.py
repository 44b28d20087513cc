"""A backup from one kind of store to the other."""

import pytest

from journal.errors import Damaged
from projections import Projection, backup, verify
from tools.harness.bank import Deposited, deposit, tamper

MATCHING = Projection("matching", version=1, schema="CREATE TABLE matching (account TEXT PRIMARY KEY)")


@MATCHING.on(Deposited)
def keep(tx, event):
    tx.execute("INSERT INTO matching SELECT ? WHERE ? LIKE 'a%'", [event.account] * 2)


@pytest.fixture(params=["to a file", "to a server"])
def ends(request, location, tmp_path):
    return (location, tmp_path / "file") if request.param == "to a file" else (tmp_path / "file", location)


def test_sql_that_differs_is_computed_again_in_the_copy(ends, open_journal):
    journal = open_journal(ends[0], projections=[MATCHING])
    deposit(journal, "Abe", 1)
    assert backup(journal, ends[1]).checked == ["matching"]
    assert verify(open_journal(ends[1], projections=[MATCHING])).clean


def test_a_damaged_table_is_still_refused(ends, open_journal):
    journal = open_journal(ends[0], projections=[MATCHING])
    tamper(ends[0], "INSERT INTO matching VALUES ('nobody')")
    with pytest.raises(Damaged, match="no backup was made"):
        backup(journal, ends[1])
