"""Labels, filters, repairs in bulk and erasing, from the command."""

import shutil
from pathlib import Path

import pytest

from tools.evidence.parked import JOURNAL


@pytest.fixture
def runs(flowkit):
    for id, customer in (("a-1", "acme"), ("a-2", "acme"), ("b-1", "bolt")):
        flowkit(f"run app.py:fragile --id {id} --label customer={customer} --label env=prod", 1)
    flowkit("run app.py:rests --id a-3 --label customer=acme --no-wait", 3)


def listed(flowkit, options=""):
    return [run["id"] for run in flowkit.json(f"list {options}")]


def test_list_takes_every_filter_and_keeps_them_for_the_next_page(flowkit, runs):
    assert listed(flowkit, "--label customer=acme --label env=prod") == ["a-2", "a-1"]
    assert listed(flowkit, "--status 'Failed, suspended' --id-prefix a- --since 2h") == ["a-3", "a-2", "a-1"]
    assert listed(flowkit, "--status suspended --status completed") == ["a-3"]
    assert listed(flowkit, "--until yesterday") == []
    first = flowkit("list --label customer=acme --status failed --limit 1").stdout
    assert [line.split()[0] for line in flowkit.follow(first).stdout.splitlines()] == ["RUN", "a-1"]
    assert "for older runs" in flowkit("--json list --limit 1").stderr
    assert "labels   customer=bolt, env=prod" in flowkit("show b-1").stdout


def test_retry_resume_and_cancel_take_all_that_match(flowkit, runs):
    before = flowkit.events()
    assert flowkit("retry --label customer=acme --dry-run").stdout.splitlines()[0] == (
        "2 of 3 runs would be retried, 1 refused"
    )
    assert flowkit.events() == before
    assert flowkit.json("retry --label customer=acme")["reasons"] == {"nothing_to_retry": 1}
    assert flowkit("resume --flow rests").stdout == "1 of 1 run resumed, 0 refused\n"
    assert listed(flowkit, "--status pending") == ["a-3", "a-2", "a-1"]
    assert "1 ended, such as 'b-1'" in flowkit("cancel --since today").stdout
    assert listed(flowkit, "--status cancelled") == ["a-3", "a-2", "a-1"]


def test_a_run_that_needed_the_repair_and_was_refused_gives_status_1(flowkit):
    Path("more.py").write_text("from app import *\n@flow\ndef top() -> Node[str]: return low.child()\n")
    with Path("more.py").open("a") as source:
        source.write("@flow\ndef low() -> Node[str]: return fragile()\n")
    flowkit("run more.py:top --id top", 1)
    assert "is a step of run 'top': retry that one" in flowkit("retry --flow low", 1).stdout


def test_erase_asks_first_and_says_what_it_could_not_take(flowkit, runs):
    assert "would erase 2 runs for good" in flowkit.refusal("erase --label customer=acme", input="y\n")
    assert flowkit.json("erase --label customer=acme --dry-run", 1)["erased"] == ["a-1", "a-2"]
    assert flowkit("erase --label customer=acme --yes", 1).stdout.splitlines()[:3] == [
        "erased 2 runs and 0 cache entries",
        "  not taken: the ids themselves, which are reserved: a-1, a-2",
        "  not taken: open runs, to cancel and then erase: a-3",
    ]
    assert flowkit.json("erase b-1 --yes")["scrubbed"]
    assert listed(flowkit) == ["a-3"]
    assert "there is no run" in flowkit.refusal("erase b-2 --yes")


@pytest.mark.parametrize("command", ["retry", "cancel", "resume", "erase --yes"])
def test_a_missing_empty_or_bad_filter_changes_nothing(flowkit, runs, command):
    for options, complaint in {
        "": "either a RUN, or filters",
        "''": "''",
        "'' --status failed": "either a RUN, or filters",
        "--label customer= --status failed": "the value of the label 'customer'",
        "--label customer": "NAME=VALUE",
        "--label =acme": "a label's name",
        "--label customer=acme --label customer=bolt": "one value",
        "--id-prefix ''": "an id prefix",
        "--flow ''": "a flow's name",
        "--flow a --flow b": "give it once",
        "--status ''": "status is one of",
        "--until ''": "is not a time",
        "--since 1h --until 2h": "the later one",
    }.items():
        assert complaint in flowkit.refusal(f"{command} {options}")


def test_a_bad_label_creates_no_journal(flowkit):
    assert "reserved" in flowkit("run app.py:rests --label schedule=x --journal new.journal", 2).stderr
    assert not Path("new.journal").exists()


def test_a_journal_of_the_first_release_is_listed_and_left_as_it_is(flowkit):
    old = Path(shutil.copy(JOURNAL.with_stem("format-1"), "old.journal"))
    before = old.read_bytes()
    assert "timer" in listed(flowkit, "--journal old.journal --status suspended --id-prefix t")
    assert "timer" in flowkit("check app.py --journal old.journal", 1).stdout
    assert old.read_bytes() == before
