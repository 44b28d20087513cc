"""The commands that need no code: reading, answering, and getting a run going again."""

import shlex
from pathlib import Path

import pytest

from flowkit.cli.program import COMMANDS
from journal import Journal
from tests.support.flowkit_command import calls, edit
from tools.harness.processes import command


def asked(flowkit, kind):
    """Park a run on a question, and return its token and the command that finishes the run."""
    run = f"""run app.py:asks --id q --input '{{"kind": "{kind}"}}'"""
    flowkit(f"{run} --no-wait", 3)
    [question] = flowkit.json("questions q")
    return question["token"], run


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("kind", "given", "value"),
    [
        ("confirm", " Y", True),
        ("confirm", "NO", False),
        ("select", "2", "Green"),
        ("select", "green", "Green"),
        ("select", "1", "1"),
        ("select", "@home", "@home"),
        ("ask", "42", "42"),
        ("ask", "@@rei knows", "@rei knows"),
        ("ask", "@text", "één\ntwo"),
        ("json", "@data", {"city": "Oslo", "floor": 3}),
    ],
)
@pytest.mark.slow
def test_an_answer_is_read_as_its_question_needs(flowkit, kind, given, value):
    Path("text").write_bytes("één\r\ntwo\r\n".encode("utf-8-sig"))
    Path("data").write_bytes('{"city": "Oslo",\r\n"floor": 3}\r\n'.encode("utf-8-sig"))
    token, run = asked(flowkit, kind)
    flowkit(f"answer {token} {shlex.quote(given)} --by rei")
    assert flowkit.json(run)["value"] == value
    assert "already been answered by rei" in flowkit.refusal(f"answer {token} {shlex.quote(given)}")


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("confirm", "maybe", "must be yes or no, not 'maybe'"),
        ("select", "5", "one of 'Red', 'Green', '1', '@home', or its number"),
        ("json", '{"city": "Oslo", "floor": "3"}', "answer.floor"),
        ("json", '{"city": "Oslo"', "the answer is not JSON"),
        ("json", '{"city": "Oslo", "floor": 3, "floor": 4}', "has the key 'floor' twice"),
        ("ask", "ANSWER", "stands for your answer"),
        ("ask", "x" * 200_000, "131"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.slow
def test_a_bad_answer_changes_nothing(flowkit, kind, given, expected):
    token, _ = asked(flowkit, kind)
    assert expected in flowkit.refusal(f"answer {token} {shlex.quote(given)}")


def test_a_bad_token_or_id_changes_nothing(flowkit):
    token, _ = asked(flowkit, "confirm")
    assert "the token" in flowkit.refusal(f"answer {token[:-3]} yes")
    assert "flowkit questions q" in flowkit.refusal("answer q yes")
    for line in ("show %", "questions %", "cancel %", "resume %", "retry %", "signal % a", "send % a 1"):
        assert "no run with the id" in flowkit.refusal(line.replace("%", "'n\udcffo\x1b'"))
    assert "no run with the id" in flowkit.refusal("settle no step --rerun")
    assert flowkit.json("show no", 2)["error"]["code"] == "run_not_found"
    assert flowkit.json("show", 2)["error"]["code"] == "usage"


def test_questions_show_their_options_and_stay_text(flowkit):
    asked(flowkit, "select")
    flowkit("""run app.py:asks --input '{"kind": "ask"}' --no-wait""", 3)
    shown = flowkit("questions").stdout
    assert "  2. Green\n" in shown
    assert "Why?\\x1b[2J" in shown
    flowkit.follow(shown, 1, ANSWER="because")
    assert [question["kind"] for question in flowkit.json("questions")] == ["select"]


def test_show_prints_the_commands_for_a_signal_and_a_message(flowkit):
    flowkit("run app.py:listens --id l --no-wait", 3)
    shown = flowkit("show l").stdout
    assert "the value is not JSON" in flowkit.refusal("signal l go seven")
    assert "put --" in flowkit.refusal("signal l go -7")

    flowkit.follow(shown, 0, JSON="7")
    assert flowkit.json("signal l 'go (now)' 8")["changed"] is False
    assert [flowkit.json("send l mail --key k -- -2")["changed"] for _ in range(2)] == [True, False]

    assert flowkit.json("run app.py:listens --id l")["value"] == [7, -2]


def test_a_park_is_lifted_by_resume_and_other_waits_are_not(flowkit):
    parked = flowkit("run app.py:rests --id r --no-wait", 3).stderr
    assert "parked until someone resumes it: lunch" in parked
    flowkit.follow(parked)
    assert flowkit("run app.py:rests --id r").stdout == "rested\n"

    token, _ = asked(flowkit, "confirm")
    assert f"flowkit answer {token}" in flowkit.refusal("resume q")
    assert [flowkit.json("cancel q")["changed"] for _ in range(2)] == [True, False]
    assert flowkit("questions").stdout == "no open questions\n"


@pytest.mark.parametrize("viewer", ["show p", "list"])
def test_a_parent_prints_the_command_that_unsticks_its_child(flowkit, viewer):
    stuck = flowkit("run app.py:parent --id p", 3).stderr
    [child] = flowkit.json("show p")["children"]
    assert f"flowkit resume {child}" in stuck
    assert "which is stuck: fragile failed with ValueError" in stuck

    Path("mended").touch()
    flowkit.follow(flowkit(viewer).stdout, -1)

    assert flowkit("run app.py:parent --id p").stdout == "mended\n"


@pytest.mark.parametrize(
    ("way", "status", "value", "publishes"),
    [(0, 0, "published t", 2), (1, 0, "by hand", 1), (2, 1, None, 1)],
    ids=["rerun", "value", "error"],
)
def test_a_step_in_doubt_prints_each_way_to_settle_it(flowkit, way, status, value, publishes):
    run = ["run", "app.py:publish", "--id", "my post", "--input", '{"text": "t"}']
    Path("crash").touch()
    assert command("flowkit", *run).returncode == 9
    Path("crash").unlink()
    stuck = flowkit(shlex.join(run), 3).stderr
    assert "just one of --value" in flowkit.refusal("settle 'my post' publish")

    flowkit.follow(stuck, way, JSON='"by hand"', MESSAGE="bounced")

    assert flowkit.json(shlex.join(run), status)["value"] == value
    assert calls() == ["publish"] * publishes


def test_show_has_each_attempt_with_its_error(flowkit):
    flowkit("run app.py:fragile --id f", 1)
    [step] = flowkit.json("show f")["steps"]
    assert [(each["number"], each["error"]["type"]) for each in step["attempts"]] == [
        (1, "ValueError"),
        (2, "ValueError"),
    ]
    shown = flowkit("show f").stdout
    assert "attempt 1" in shown
    assert "in fragile" in shown
    assert "\x1b" not in shown


@pytest.mark.slow
def test_show_has_one_row_for_an_attempt_that_crashed_twice(flowkit):
    run = ["run", "app.py:publish", "--id", "p", "--input", '{"text": "t"}']
    Path("crash").touch()
    for _ in range(2):
        assert command("flowkit", *run).returncode == 9
        flowkit(shlex.join(run), 3)
        flowkit("settle p publish --rerun")
    Path("crash").unlink()
    flowkit(shlex.join(run))
    [row] = [line for line in flowkit("show p").stdout.splitlines() if "interrupted" in line]
    assert row.split()[:2] + row.split()[-2:] == ["attempt", "1", "2", "times"]


def test_retrying_from_a_step_asks_before_it_repeats_what_is_irreversible(flowkit):
    run = """run app.py:digest --input '{"url": "x"}' --id post"""
    flowkit.follow(flowkit(f"{run} --no-wait", 3).stderr, ANSWER="yes")
    flowkit(run)
    assert "publish: to allow that, name each with --repeat" in flowkit.refusal("retry post --from summarize")
    flowkit("retry post --from summarize --repeat publish --by Rei")
    assert flowkit.json("show post")["status"] == "pending"
    assert (
        "Rei  ran it again from summarize, repeating the irreversible publish" in flowkit("show post").stdout
    )


def test_list_filters_and_pages(flowkit):
    for id in "abc":
        flowkit(f"run app.py:rests --id {id} --detach")
    flowkit("run app.py:fragile --id d", 1)
    assert [run["id"] for run in flowkit.json("list")] == [*"dcba"]
    assert [run["id"] for run in flowkit.json("list --status failed")] == ["d"]
    older = flowkit.follow(flowkit("list --flow rests --limit 2").stdout).stdout
    assert [line.split()[0] for line in older.splitlines()] == ["RUN", "a"]


@pytest.mark.slow
def test_check_names_the_runs_that_an_edit_would_strand_and_touches_nothing(flowkit):
    def run(size):
        return f"""run app.py:staged --id r{size} --input '{{"size": {size}}}' --no-wait"""

    for size in range(1, 21):
        flowkit(f"{run(size)} --detach")
        if size % 2:
            flowkit(f"signal r{size} a")
    flowkit(run(1), 3)
    for size in range(2, 21):
        flowkit(run(size), 3)
    assert flowkit("check app.py").stdout == "this code would strand none of 20 open runs\n"
    edit('"large"', '"larger"')
    before = flowkit.events(), calls()

    report = flowkit.json("check app.py", 1)

    assert (report["checked"], [each["run"] for each in report["stranded"]]) == (20, ["r18", "r19", "r20"])
    assert all("fetch, or what leads to it, has changed" in each["why"] for each in report["stranded"])
    assert (flowkit.events(), calls()) == before
    flowkit.follow(flowkit("check app.py:make app.py:staged", 1).stdout)
    assert [each["run"] for each in flowkit.json("check app.py", 1)["stranded"]] == ["r19", "r20"]


def test_check_counts_a_flow_that_is_gone_unless_it_is_left_out(flowkit):
    flowkit("run app.py:rests --id r --no-wait", 3)
    assert "this code has no rests" in flowkit("check app.py:digest", 1).stdout
    flowkit("check app.py:digest --flow digest")


def test_show_prints_a_whole_adopt_command_without_the_code(flowkit):
    flowkit("run app.py:rests --id r --no-wait", 3)
    edit('park("lunch").then(done("rested"))', 'done("no lunch")')
    flowkit("run app.py:rests --id r", 3)
    flowkit.follow(flowkit("show r").stdout)
    assert flowkit("run app.py:rests --id r").stdout == "no lunch\n"


def test_a_parent_prints_the_command_that_adopts_for_its_child(flowkit):
    flowkit("run app.py:parent --id p", 3)
    edit("    return fragile()", '    return done("anew")')
    flowkit.follow(flowkit("show p").stdout)
    stuck = flowkit("run app.py:parent --id p", 3).stderr
    flowkit.follow(stuck)
    assert flowkit("run app.py:parent --id p").stdout == "anew\n"


def test_a_parent_prints_the_command_that_its_child_waits_for(flowkit):
    edit("return careful.child()", "return rests.child()")
    flowkit.follow(flowkit("run app.py:parent --id p --no-wait", 3).stderr)
    assert flowkit("run app.py:parent --id p").stdout == "rested\n"


def test_a_settlement_of_the_wrong_type_leaves_the_step_in_doubt(flowkit):
    Path("crash").touch()
    command("flowkit", "run", "app.py:publish", "--id", "p", "--input", '{"text": "t"}')
    flowkit("run app.py:publish --id p", 3)
    flowkit("settle p publish --value 5")
    flowkit.follow(flowkit("run app.py:publish --id p", 3).stderr, 1, JSON='"by hand"')
    assert flowkit("run app.py:publish --id p").stdout == "by hand\n"


@pytest.mark.slow
def test_commands_that_read_leave_every_file_as_it_was(flowkit):
    flowkit("run app.py:rests --id r --no-wait --journal file", 3)
    before = files()
    for line in ("list", "show r", "questions", "check app.py app.py:make", "plan app.py:rests"):
        assert command("flowkit", "--journal", "file", *line.split()).returncode == 0
        assert files() == before, line


def test_only_run_and_worker_make_a_journal(flowkit, monkeypatch):
    for line in ("list", "show r", "questions", "check app.py", "cancel r", "answer t yes", "adopt app.py r"):
        assert "typo does not exist" in flowkit(f"{line} --journal typo", 2).stderr
    assert [path.name for path in files()] == ["app.py"]
    monkeypatch.delenv("FLOWKIT_JOURNAL")
    assert "give --journal app.journal, or set FLOWKIT_JOURNAL" in flowkit("list", 2).stderr


def test_a_journal_without_flows_has_no_runs_and_gains_no_tables(flowkit, location):
    flowkit.events()
    assert flowkit("list").stdout == "no runs\n"
    flowkit.refusal("cancel r")
    with Journal(location, mode="read") as journal, journal.read() as tx:
        assert tx.catalog() == {}


@pytest.mark.parametrize("line", ["list %", "show %", "run %", "list --status %", "% list", "answer % yes"])
@pytest.mark.parametrize(
    "address", ["postgresql://me:hunter2@127.0.0.1/db", "postgresql:///db?password=hunter2"]
)
def test_a_password_in_the_wrong_place_is_not_repeated(flowkit, line, address):
    flowkit.events()
    assert "hunter2" not in flowkit(line.replace("%", address), 2).output


@pytest.mark.parametrize(
    ("line", "help"), [("--jornal x list", " --help`"), ("lst", " --help`"), ("show a b", " show --help`")]
)
def test_a_line_that_cannot_be_parsed_is_refused_in_one_line(flowkit, line, help):
    assert help in flowkit.refusal(line)
    assert flowkit.json(line, 2)["error"]["code"] == "usage"


def test_every_command_has_help_and_takes_the_shared_options(flowkit):
    for name in COMMANDS:
        shown = flowkit(f"{name} --help").stdout
        assert "--json" in shown
        assert "--journal" in shown
