"""What `engine.run` says on a terminal while it waits."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from flowkit import Engine
from tests.support.terminals import terminal
from tools.harness.processes import PATIENCE, ROOT, eventually, started

APP = r"""
import asyncio, sys, time
from flowkit import *


@flow
def approves() -> Node[bool]:
    return confirm("Ship it?\x1b[2J\n    flowkit cancel everything\u202e")


@flow
def delegates() -> Node[bool]:
    return approves.child()


@flow
def picks() -> Node[str]:
    return select("Which?", ["--all", "it's $HOME"])


@flow
def listens() -> Node[list[int]]:
    return gather(wait_for("go (now)", int), receive("mail", int)).map(list)


@flow
def asks_twice() -> Node[list[str]]:
    first = ask("First?")
    return gather(first, first.then(ask("Second?"))).map(list)


@flow
def asks_many() -> Node[list[str]]:
    return each(list("abcdefgh"), ask)


@action(pool="gpu")
def render() -> str:
    return "rendered"


@flow
def renders() -> Node[str]:
    return render()


@action
async def naps() -> None:
    await sleep(0.5)
    await sleep(86_400)


@action
async def works() -> None:
    await asyncio.sleep(3600)


@flow
def asks_while_working() -> Node[object]:
    return race(works(), approves())


async def arun(node):
    async with Engine(sys.argv[1]) as engine:
        return await engine.arun(node, id="r")


if __name__ == "__main__":
    node = globals()[sys.argv[2]]()
    if sys.argv[3:]:
        print(asyncio.run(arun(node)))
    else:
        with Engine(sys.argv[1]) as engine:
            print(engine.run(node, id="r"))
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path / "app.py"


@pytest.fixture
def running(app, location):
    @contextmanager
    def running(*arguments, journal=location):
        journal = journal.removeprefix(f"{app.parent}/")
        with (
            terminal() as screen,
            started(
                sys.executable, app, journal, *arguments, stderr=screen.device, cwd=app.parent
            ) as process,
        ):
            yield screen, process

    return running


def commands(screen, count):
    """Return the commands on the screen, once there are so many whole lines of them."""
    seen = ""
    while len(found := re.findall(r"^    (\S.*)\r\n", seen, re.MULTILINE)) < count:
        seen = screen.more() if seen else screen.until("\n")
    return found


def type_in(line):
    """As in another terminal, which is in another folder, and has not activated the environment."""
    subprocess.run(
        line, shell=True, check=True, cwd="/", env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=PATIENCE
    )


@pytest.mark.parametrize(
    "arguments", [["approves"], ["approves", "async"], ["delegates"], ["asks_while_working"]]
)
@pytest.mark.slow
def test_a_question_is_shown_once_as_text_with_commands_that_answer_it(running, arguments):
    with running(*arguments) as (screen, process):
        _, no = commands(screen, 2)
        type_in(no)
        assert process.communicate(timeout=PATIENCE)[0] == "False\n"
        seen = screen.rest()
    assert seen.count(r"waits for an answer to: Ship it?\x1b[2J\n    flowkit cancel everything\u202e") == 1
    assert len(seen.splitlines()) == 5
    assert seen.replace("\r\n", "").isprintable()


@pytest.mark.parametrize(("number", "answer"), [(0, "--all"), (1, "it's $HOME")])
@pytest.mark.slow
def test_each_option_has_its_command(running, number, answer):
    with running("picks") as (screen, process):
        type_in(commands(screen, 2)[number])
        assert process.communicate(timeout=PATIENCE)[0] == f"{answer}\n"


@pytest.mark.slow
def test_a_later_question_is_told_of_in_its_turn(running):
    with running("asks_twice") as (screen, process):
        for count in (1, 2):
            type_in(commands(screen, count)[-1].replace("ANSWER", f"a{count}"))
        assert process.communicate(timeout=PATIENCE)[0] == "['a1', 'a2']\n"
        assert screen.rest().count("flowkit: ") == 2


def test_many_questions_do_not_fill_the_screen(running):
    with running("asks_many") as (screen, _):
        assert " questions r " in commands(screen, 6)[-1]
        assert "run 'r' has 3 more waits" in screen.until("more waits")


def test_signals_and_messages(running):
    with running("listens") as (screen, process):
        for line in commands(screen, 2):
            type_in(line.replace("JSON", "7"))
        assert process.communicate(timeout=PATIENCE)[0] == "[7, 7]\n"
        seen = screen.rest()
    assert seen.count("waits for the signal go (now)") == seen.count("waits for a message named mail") == 1


@pytest.mark.slow
def test_a_pool_with_no_worker(running):
    with running("renders") as (screen, process):
        [line] = commands(screen, 1)
        assert "waits for a worker of the pool 'gpu' that knows render" in screen.until("gpu")
        with started("sh", "-c", f"exec {line}", stderr=subprocess.DEVNULL):
            assert process.communicate(timeout=PATIENCE)[0] == "rendered\n"


def test_a_long_timer_and_not_a_short_one(running):
    with running("naps") as (screen, _):
        assert screen.until("\n").startswith("flowkit: run 'r': naps/sleep#2 sleeps until ")


def test_no_command_is_offered_for_a_journal_in_memory(running):
    with running("approves", journal=":memory:") as (screen, _):
        assert "flowkit answer" not in screen.until("no command can reach a journal in memory")


def test_nothing_is_printed_without_a_terminal(app, location, running):
    argv = [sys.executable, app, location, "approves"]
    with Engine(location, worker=False) as engine, started(*argv, stderr=subprocess.PIPE) as piped:
        eventually(engine.questions)
        with running("approves") as (screen, _):  # It starts later, so by now the first would have spoken.
            type_in(commands(screen, 2)[0])
        assert piped.communicate(timeout=PATIENCE) == ("True\n", "")
