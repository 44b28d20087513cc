"""`run`, `plan` and `worker`: the commands that load code."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.flowkit_command import calls, edit
from tests.support.terminals import terminal
from tools.harness.processes import PATIENCE, eventually, started

PROGRAM = Path(sys.executable).with_name("flowkit")
DIGEST = """app.py:digest --input '{"url": "x"}'"""
INPUT = '{\n  "to": {"city": "Tromsø", "floor": 3},\n  "note": "a\\r\\nb"\n}\n'
ECHOED = [{"city": "Tromsø", "floor": 3}, "a\r\nb"]


def test_a_run_parks_is_answered_without_its_code_and_goes_on_where_it_was(flowkit):
    parked = flowkit(f"run {DIGEST} --id post --no-wait", 3)
    assert "confirm waits for an answer to: Publish it?" in parked.stderr

    Path("app.py").rename("away")
    flowkit.follow(parked.stderr, ANSWER="yes")
    Path("away").rename("app.py")

    assert flowkit(f"run {DIGEST} --id post").stdout == "published 2 pages\n"
    assert sorted(calls()) == ["fetch x", "fetch x/a", "fetch x/b", "publish"]


def test_json_output_holds_nothing_that_the_code_prints(flowkit):
    ran = flowkit.json("""run app:fetch --input '{"url": "x"}'""")
    assert (ran["status"], ran["value"]) == ("completed", ["x/a", "x/b"])


@pytest.mark.parametrize(
    "data",
    [INPUT.encode(), INPUT.encode("utf-8-sig"), INPUT.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["clean", "bom", "bom-crlf"],
)
def test_input_reads_the_same_however_it_was_saved_and_given(flowkit, data):
    Path("in put.json").write_bytes(data)
    for source in ("'@in put.json'", "-", f"'{data.decode()}'"):
        assert flowkit.json(f"run app.py:echo --id same --input {source}", input=data)["value"] == ECHOED


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("""app.py:echo -i '{"to": {"city": "Oslo", "floor": "3"}}'""", ["--input", "to", "floor", "int"]),
        ("""app.py:echo -i '{"too": 1}'""", ["--input", "'too'", "it takes to, note"]),
        ("app.py:echo", ["--input", "to", "missing"]),
        ("app.py:echo -i '[1]'", ["--input", "object"]),
        ("app.py:echo -i '{to: 1}'", ["--input is not JSON", "double quotes"]),
        ("app.py:echo -i '{\n// to\n}'", ["on line 2, at '// to'", "comment"]),
        ("app.py:echo -i '```json\n{}\n```'", ["on line 1, at '```json'", "code fence"]),
        ("""app.py:echo -i '{"note": "",}'""", ["trailing comma"]),
        ("""app.py:echo -i '{"note": '""", ["truncated", "closed"]),
        ("app.py:echo -i ''", ["--input is empty"]),
        ("app.py:echo -i in.json", ["@in.json"]),
        ("app.py:echo -i @nowhere", ["--input", "'nowhere'", "No such file"]),
        ("app.py:echo -i @wide", ["--input is not UTF-8"]),
        ("app.py:echo -i @huge", ["--input is over the limit of 64 MiB"]),
        ("""app.py:echo -i '{"to": {"city": "a", "\\u0063ity": "b", "floor": 1}}'""", ["'city' twice"]),
        ("app.py:fetch", ["url", "with --input"]),
        ("app.py:echo -i @deep", ["--input is not JSON"]),
        ("app.py:rests --id ' '", ["an id is printable text"]),
        ("app.py:rest", ["nothing named 'rest'", "digest"]),
        ("app.py", ["not one flow", "app.py:fetch"]),
        ("ap.py:rests", ["there is no file ap.py"]),
        ("nowhere:rests", ["nowhere cannot be imported"]),
        ("broken.py:rests", ["ZeroDivisionError", "broken.py:2"]),
        ("app.py:rests --engine app.py:note", ["returned NoneType, not an Engine"]),
    ],
)
def test_a_bad_request_gets_one_line_and_makes_no_journal(flowkit, arguments, expected):
    Path("wide").write_text(INPUT, encoding="utf-16")
    Path("deep").write_text("[" * 100_000)
    Path("broken.py").write_text("\n1 / 0")
    with Path("huge").open("wb") as huge:
        huge.truncate(1 << 30)

    [error] = flowkit(f"run {arguments} --journal new", 2).stderr.splitlines()

    assert [part for part in expected if part not in error] == [], error
    assert not Path("new").exists()


def test_an_id_cannot_be_reused_for_other_work(flowkit):
    flowkit(f"run {DIGEST} --id post --detach")
    assert "'post' is pending with flow digest" in flowkit.refusal("run app.py:rests --id post")


def test_a_failed_run_prints_the_command_that_retries_it(flowkit):
    failed = flowkit("run app.py:fragile --id '-it'\"'\"'s $HOME'", 1)
    assert "ValueError: broken \\x1b[2J" in failed.stderr
    assert "\x1b" not in failed.stderr

    Path("mended").touch()
    assert "if no worker is running" in flowkit.follow(failed.stderr).stdout

    assert flowkit("run app.py:fragile --id '-it'\"'\"'s $HOME'").stdout == "mended\n"


def test_a_file_in_a_package_keeps_its_relative_imports(flowkit):
    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("app.py").rename("shop/steps.py")
    Path("shop/flows.py").write_text("from .steps import greet, make")
    for module in ("shop/flows.py", "shop.flows"):
        assert flowkit(f"run {module}:greet --engine {module}:make").stdout == "hello\n"


def test_a_plan_is_a_tree_and_runs_nothing(flowkit):
    assert flowkit(f"plan {DIGEST}").stdout.splitlines() == [
        "digest",
        "├─ fetch",
        "├─ each  ← fetch",
        "│  └─ fetch  ← item",
        "├─ summarize  ← each",
        "├─ confirm  ← summarize",
        "└─ branch  ← confirm",
        "   ├─ then",
        "   │  └─ publish (irreversible)  ← summarize",
        "   └─ otherwise",
        "      └─ done",
    ]
    assert [path.name for path in Path().iterdir()] == ["app.py"]


def test_a_name_stays_text_in_mermaid(flowkit):
    edit("@action\ndef summarize", "@action(name='a\"]<b>')\ndef summarize")
    lines = flowkit(f"plan {DIGEST} --mermaid").stdout.splitlines()
    names = [node["name"] for node in flowkit.json(f"plan {DIGEST}")["nodes"]]
    summary = names.index('a"]<b>')
    assert f'  n{summary}["a#34;#93;#60;b#62;"]' in lines
    assert f"  n{summary} --> n{names.index('publish')}" in lines


def test_a_plan_with_a_mistake_is_shown_with_its_line(flowkit):
    edit('    return park("lunch")', '    fragile()\n    return park("lunch")')
    assert "fragile is planned and never used" in flowkit("plan app.py:rests", 1).stderr


def test_a_terminal_sees_each_step_and_an_interrupt_loses_nothing(flowkit):
    argv = [PROGRAM, "run", "app.py:digest", "--input", '{"url": "x"}', "--id", "post"]
    with terminal() as screen, started(*argv, stderr=screen.device) as process:
        screen.until("ANSWER")
        process.terminate()
        seen = screen.rest()
        assert process.wait(PATIENCE) == 130
    assert "each[1]/fetch" in seen
    flowkit.follow(seen, 0, ANSWER="yes")
    assert flowkit.follow(seen, -1).stdout == "published 2 pages\n"
    assert len(calls()) == 4


def test_what_a_step_prints_takes_the_place_of_the_line_that_changes(flowkit):
    with (
        terminal() as screen,
        started(PROGRAM, "run", "app.py:slow", stdout=screen.device, stderr=screen.device),
    ):
        screen.until('{"half":"way"}')
        Path("released").touch()
        seen = screen.rest()
    left = [re.sub(r"\x1b\[[?\d]+[a-z]", "", line.rpartition("\r\x1b[K")[2]) for line in seen.split("\r\n")]
    assert "1 under way: lingers" in seen
    assert {"lingering", "bye", '["next/a","next/b"]'} <= set(left)
    assert not any("under way" in line for line in left)


def test_a_worker_finishes_its_step_after_sigterm_and_starts_no_other(flowkit):
    flowkit("run app.py:slow --id s --detach")
    with started(PROGRAM, "worker", "app.py", stderr=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == "lingering\n"
        worker.terminate()
        assert any("draining" in line for line in worker.stderr)
        Path("released").touch()
        assert worker.wait(PATIENCE) == 0
    assert (calls(), flowkit.json("show s")["status"]) == (["lingered"], "pending")
    flowkit("run app.py:slow --id s")
    assert calls() == ["lingered", "fetch next"]


def test_an_id_is_enough_to_go_on_with_a_run(flowkit):
    flowkit(f"run app.py:echo --id e --input '{INPUT}' --detach")
    assert flowkit.json("run app.py:echo --id e")["value"] == ECHOED
    assert "the argument to of echo is missing" in flowkit.refusal("run app.py:echo --id other")
    edit("floor: int", "floor: str")
    assert "the run's recorded input" in flowkit.refusal("run app.py:echo --id e")


@pytest.mark.parametrize("targets", [["app.py:make"], ["app.py", "app:make"]])
def test_a_worker_takes_its_engine_from_the_users_function_and_stops_on_sigterm(flowkit, targets):
    edit("@action\ndef greet", "@action(pool='gpu')\ndef greet")
    id = flowkit("run app.py:greet --detach").stdout.strip()
    assert "a worker of the pool 'gpu'" in flowkit(f"show {id}").stdout

    with started(PROGRAM, "worker", *targets, "--pool", "gpu", "--json", stderr=subprocess.PIPE) as worker:
        log = [json.loads(worker.stderr.readline()) for _ in range(2)]
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(PATIENCE) == 0

    assert [(entry["event"], entry.get("run")) for entry in log] == [("working", None), ("completed", id)]
    assert flowkit.json(f"show {id}")["value"] == "hello"


@pytest.mark.parametrize("target", ["app.py", "app.py:make"])
def test_a_pool_with_a_limit_takes_its_runs_one_at_a_time_by_priority(flowkit, target):
    edit("@action\ndef greet() -> str:\n", "@action(pool='cpu')\ndef greet() -> str:\n    return 'hi'\n")
    for id, priority in (("low", -5), ("plain", 0), ("urgent", 100)):
        flowkit(f"run app.py:greet --detach --id {id} --priority {priority}")
    with started(PROGRAM, "worker", target, "--pool", "cpu=1", "--pool", "other"):
        eventually(lambda: flowkit.json("show low")["status"] == "completed")
    seen = [
        (each.type, each.stream)
        for each in flowkit.events()
        if each.type in ("flow.claimed", "flow.completed")
    ]
    assert seen == [
        (kind, f"run/{id}")
        for id in ("urgent", "plain", "low")
        for kind in ("flow.claimed", "flow.completed")
    ]
    assert flowkit("run app.py:greet --pool cpu=1").stdout == "hi\n"


def test_a_bad_pool_priority_or_key_is_refused_and_a_run_in_line_says_why(flowkit):
    edit("@flow\ndef digest", "@flow(concurrency=Limit(1, key=lambda url: url[0]))\ndef digest")
    flowkit(f"run {DIGEST} --id first --no-wait", 3)
    waiting = flowkit(f"run {DIGEST} --id second --no-wait", 3).stderr
    assert "concurrency limit of digest for 'x', whose holders include 'first'" in waiting
    assert "limit of digest for 'x'" in flowkit("show second").stdout
    for pool in ("cpu=0", "cpu=", "=1", "cpu=many", "cpu=1.5"):
        assert "as in cpu=2" in flowkit.refusal(f"worker app.py --pool {pool}")
    assert "-1,000 to 1,000" in flowkit.refusal(f"run {DIGEST} --priority 5000")
    assert "raised IndexError" in flowkit.refusal("""run app.py:digest --input '{"url": ""}'""")


def test_a_worker_for_a_whole_file_logs_how_to_unstick_a_run(flowkit):
    flowkit("run app.py:careful --id c --detach")
    with started(PROGRAM, "worker", "app.py", "--lease", "10s", stderr=subprocess.PIPE) as worker:
        assert "flowkit resume c" in next(line for line in worker.stderr if "stuck" in line)
        Path("mended").touch()
        flowkit("resume c")
        eventually(lambda: flowkit.json("show c")["value"] == "mended")


def test_options_that_the_users_engine_cannot_take_are_refused(flowkit):
    edit("def make(journal, **options):", "def make(journal):")
    assert "**options" in flowkit.refusal("worker app.py:make --threads 2")
    edit("**options)", "worker=False)")
    assert "drop worker=False" in flowkit("worker app.py:make", 2).stderr
    assert "not a duration" in flowkit.refusal("worker app.py --grace 30")


OBSERVED = """
from contextvars import ContextVar

tenant = ContextVar("tenant")


class Notes(Observer):
    def run_ended(self, run):
        note(f"{run.flow} {run.status} for {tenant.get()}")


@action
def whose() -> str:
    return tenant.get()


def observed(journal, **options):
    if "TENANT" in os.environ:
        tenant.set(os.environ["TENANT"])
    return Engine(journal, flows=[whose], propagate=[tenant], observers=[Notes()], **options)
"""


def test_an_engine_s_function_gives_the_command_variables_and_observers(flowkit, monkeypatch):
    edit("def make(", f"{OBSERVED}\n\ndef make(")
    with monkeypatch.context() as caller:
        caller.setenv("TENANT", "acme")
        flowkit("run app.py:whose --engine app.py:observed --id one --detach")
    assert "context variable 'tenant'" in flowkit("check app.py:whose", 1).output
    flowkit("check app.py:observed")
    assert flowkit("run app.py:whose --engine app.py:observed --id one").stdout == "acme\n"
    assert calls() == ["whose completed for acme"]


def test_stats_as_text_and_as_json(flowkit):
    flowkit("""run app.py:fetch --input '{"url": "a"}'""")
    flowkit("run app.py:rests --id resting --no-wait", 3)
    flowkit("run app.py:listens --id waiting --detach")
    before = flowkit.events()
    stats = flowkit.json("stats")
    assert {status for status, count in stats["runs"].items() if count} == {
        "completed",
        "suspended",
        "pending",
    }
    assert (stats["oldest_pending"]["id"], stats["lines"], stats["workers"]) == ("waiting", [], [])
    text = flowkit("stats").stdout
    assert ["completed", "1"] in map(str.split, text.splitlines())
    assert "the oldest pending run is 'waiting' of listens, which has waited" in text
    assert text.endswith("no worker is alive\n")
    assert flowkit.events() == before
