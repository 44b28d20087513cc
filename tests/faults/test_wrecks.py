"""Files that have lost the pages which say what they hold."""

import io
import shutil

import pytest

from journal import Journal
from journal.errors import BadImport, Damaged, Foreign
from journal.salvage import salvage
from journal.transfer import import_log
from tools.evidence.parked import JOURNAL
from tools.harness.bank import envelopes

WHOLE = JOURNAL.read_bytes()


@pytest.fixture
def log(tmp_path):
    with Journal(shutil.copy(JOURNAL, tmp_path)) as journal:
        return envelopes(journal)


def salvaged(folder, content):
    (wreck := folder / "wreck").write_bytes(content)
    with Journal(":memory:") as target:
        saved = salvage(wreck, target).copied.events
        assert wreck.read_bytes() == content
        return envelopes(target)[:saved]


@pytest.mark.parametrize("lost", [16, 512, 4096])
def test_every_event_outlives_the_loss_of_the_file_s_start(tmp_path, log, lost):
    assert salvaged(tmp_path, bytes(lost) + WHOLE[lost:]) == log


@pytest.mark.parametrize("into_a_page", [0, 100, 4000])
def test_the_first_commits_outlive_a_cut_that_took_the_schema_with_it(tmp_path, log, into_a_page):
    # A copy makes its projections' tables last, so its schema lies at the end.
    saved = salvaged(tmp_path, WHOLE[: 14 * 4096 + into_a_page])
    assert 50 < len(saved) < len(log)
    assert saved == log[: len(saved)]


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (WHOLE[:50], Damaged, "no event of .*wreck can be saved: restore a backup"),
        (b"Dear diary, " * 1000, Foreign, "wreck is not a journal"),
        (b"", Foreign, "wreck is empty"),
    ],
    ids=["a stub", "text", "nothing"],
)
def test_a_file_with_nothing_to_save_is_refused_by_name(tmp_path, content, error, words):
    with pytest.raises(error, match=words):
        salvaged(tmp_path, content)


def test_a_journal_given_to_import_is_called_what_it_is():
    with Journal(":memory:") as target, pytest.raises(BadImport, match="a database, not an export"):
        import_log(io.BytesIO(WHOLE), target)
