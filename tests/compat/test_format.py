"""docs/reference/format.md is true, and is enough to write a reader."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from journal import Journal
from tests.support.stored_events import described
from tools.evidence.parked import JOURNAL
from tools.harness.bank import envelopes
from tools.harness.processes import ROOT

PAGE = (ROOT / "docs" / "reference" / "format.md").read_text()
LISTED = dict(
    re.findall(r"^\| `(.+?)` \| `(.+?)` \| .+ \|$", PAGE.partition("\n## Events\n")[2], re.MULTILINE)
)
READER = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def path(tmp_path):
    return shutil.copy(JOURNAL, tmp_path / "a ?#journal")


def read(path):
    """Run the page's reader where nothing but the standard library can be imported."""
    script = f"{READER}\nprint(json.dumps(list(read_events({str(path)!r}))))"
    return subprocess.run([sys.executable, "-I", "-S", "-c", script], capture_output=True, text=True)


def test_the_page_lists_every_stored_event_with_its_fields():
    assert described() == LISTED


def test_the_page_s_reader_sees_what_the_product_does_even_in_an_open_journal(path):
    with Journal(path) as journal:
        with journal.write() as tx:
            tx.prune(["run/completed"])
        stored = [
            [each.position, each.stream, each.type, json.loads(each.data)] for each in envelopes(journal)
        ]
        assert json.loads(read(path).stdout) == stored


def test_every_pinned_event_has_the_fields_and_the_stream_that_the_page_gives(path):
    table = PAGE.partition("\n## Streams\n")[2].partition("\n## ")[0]
    shown = re.findall(r"`(.+?)`", "".join(re.findall(r"^\|.*?\|", table, re.MULTILINE)))
    streams = "|".join(re.sub("[A-Z]+", ".+", stream) for stream in shown)
    events = json.loads(read(path).stdout)
    assert len(events) > 200
    for _, stream, tag, data in events:
        fields = dict(re.findall(r"(\w+): (.*?)(?=, \w+: |$)", LISTED[tag]))
        assert {name for name, kind in fields.items() if " = " not in kind} <= data.keys() <= fields.keys()
        assert re.fullmatch(streams, stream)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("UPDATE events SET at = at + 1 WHERE position = 2", "the event at position 2 was changed"),
        ("DELETE FROM events WHERE position = 2", "events are missing"),
        ("PRAGMA user_version = 3", "not a journal of format 1 or 2"),
    ],
)
def test_the_page_s_reader_refuses_damage(path, damage, complaint):
    with closing(sqlite3.connect(path)) as file:
        file.executescript(damage)
    assert complaint in read(path).stderr
