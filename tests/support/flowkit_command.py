"""An app for the `flowkit` command to run, and a way to run the command in this process."""

import json
import shlex
import sys
from pathlib import Path

import structlog
from click.testing import CliRunner

from flowkit.cli import main
from journal import Journal

APP = """
import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from flowkit import *


def note(what):
    with open("calls", "a") as calls:
        print(what, file=calls)


@dataclass
class Address:
    city: str
    floor: int


@action
def fetch(url: str) -> list[str]:
    note(f"fetch {url}")
    print("chatter")
    return [f"{url}/a", f"{url}/b"]


@action
def summarize(pages: list[list[str]]) -> str:
    return f"{len(pages)} pages"


@action(tier="irreversible")
def publish(text: str) -> str:
    note("publish")
    if Path("crash").exists():
        os._exit(9)
    return f"published {text}"


@action(retry=RetryPolicy(max_attempts=2, initial=0.001))
def fragile() -> str:
    if not Path("mended").exists():
        raise ValueError("broken \\x1b[2J")
    return "mended"


@action
def echo(to: Address, note: str = "") -> list[Address | str]:
    return [to, note]


@flow
def digest(url: str) -> Node[str | None]:
    text = summarize(each(fetch(url).output, fetch).output)
    return confirm("Publish it?", context=text.output).branch(
        lambda yes: yes, then=publish(text.output), otherwise=done(None)
    )


@flow
def asks(kind: str) -> Node[str | bool | Address]:
    match kind:
        case "ask":
            return ask("Why?\\x1b[2J")
        case "confirm":
            return confirm("Sure?")
        case "select":
            return select("Which?", ["Red", "Green", "1", "@home"])
    return ask_json("Where?", Address)


@flow
def listens() -> Node[list[int]]:
    return gather(wait_for("go (now)", int), receive("mail", int)).map(list)


@flow
def rests() -> Node[str]:
    return park("lunch").then(done("rested"))


@flow(suspend_on_failure=True)
def careful() -> Node[str]:
    return fragile()


@flow
def parent() -> Node[str]:
    return careful.child()


@flow
def staged(size: int) -> Node[str]:
    first = fetch("large" if size > 17 else "small")
    return first.then(wait_for("a")).then(summarize([first.output])).then(wait_for("b")).then(done("end"))


@action
async def lingers() -> str:
    print("lingering\\n", end="", flush=True)
    step().emit({"half": "way"})
    while not Path("released").exists():
        await asyncio.sleep(0.01)
    print("bye", flush=True)
    note("lingered")
    return "done"


@flow
def slow() -> Node[list[str]]:
    return lingers().then(fetch("next"))


@action
def greet() -> str:
    return step().resource(str)


def make(journal, **options):
    return Engine(journal, flows=[greet], resources=["hello"], **options)
"""


class Command:
    """Runs `flowkit` in this process, importing the app anew each time as a new process would."""

    def __init__(self, location):
        self.location = location

    def __call__(self, line, status=0, input=None):
        result = CliRunner().invoke(main, shlex.split(line), input=input, catch_exceptions=False)
        structlog.reset_defaults()
        for name in [name for name in sys.modules if name.partition(".")[0] in ("app", "shop")]:
            del sys.modules[name]
        assert result.exit_code == status, result.output
        return result

    def json(self, line, status=0, input=None):
        return json.loads(self(f"--json {line}", status, input).stdout)

    def refusal(self, line, input=None):
        """Require one line of error and an unchanged log, and return the line."""
        before = self.events()
        result = self(line, 2, input)
        assert self.events() == before
        [error] = result.stderr.splitlines()
        assert result.stdout == ""
        return error

    def follow(self, output, number=0, **words):
        """Run a command that was printed, with words in place of its placeholders."""
        printed = [line.strip() for line in output.splitlines() if line.startswith("    flowkit ")][number]
        return self(shlex.join(words.get(word, word) for word in shlex.split(printed)[1:]))

    def events(self):
        with Journal(self.location) as journal:
            return list(journal.events())


def calls():
    return Path("calls").read_text().splitlines()


def edit(old, new):
    source = Path("app.py").read_text()
    assert old in source
    Path("app.py").write_text(source.replace(old, new))
