"""Each limit past which input is refused, with a way to make input of any size against it."""

import io
import re
import resource
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import flowkit
from flowkit import (
    Action,
    Deferred,
    Engine,
    FlowError,
    Graph,
    action,
    ask,
    ask_json,
    done,
    flow,
    gather,
    select,
    step,
    wait_for,
)
from flowkit.runs.tokens import Token
from journal import Journal, JournalError
from journal.transfer import import_log
from square import Square, SquareError
from square.flows import on_mention
from tools.evidence.workload import greet
from tools.harness.bank import Noted
from tools.harness.processes import ROOT

KIB, MIB = 1 << 10, 1 << 20
USUAL_SPARE = 128 * MIB


class Limit(NamedTuple):
    attempt: Callable[[int], object]
    """Does something with input of this size."""
    far: int = 8 * MIB
    """A size far past the limit."""
    spare: int = USUAL_SPARE
    """The memory that the attempts may add, the input's own included."""


class _Endless(io.RawIOBase):
    """A file of a first line, and then of blanks that take no memory until they are read."""

    def __init__(self, start, blanks):
        self._start, self._left = io.BytesIO(start), blanks

    def readable(self):
        return True

    def readinto(self, buffer):
        if count := self._start.readinto(buffer):
            return count
        count = min(len(buffer), self._left)
        buffer[:count], self._left = b" " * count, self._left - count
        return count


_HEADER = b'{"journal_format":1,"last_position":0}'


@action(concurrency=flowkit.Limit(1, key=lambda size: "k" * size))
def keyed(size: int) -> None:
    pass


@action
def take(value: object) -> None:
    pass


@action
def give(size: int) -> str:
    return _text_of(size)


@action
def give_nested(depth: int) -> object:
    return _deep(depth)


@action
def report(size: int) -> None:
    step().emit(_text_of(size))


@action
async def write_items(sizes: list[int], name: str = "out") -> None:
    for size in sizes:
        step().stream(name).write(_text_of(size))


@flow
def nested(depth: int) -> object:
    return reduce(lambda node, _: gather(node), range(depth - 1), done())  # The flow is a level.


@flow
def waiting() -> object:
    return wait_for("never")


def _append(stream, event):
    with Journal(":memory:") as journal, journal.write() as tx:
        tx.append(stream, event)


def _import(start, blanks):
    with Journal(":memory:") as journal:
        import_log(io.BufferedReader(_Endless(start, blanks)), journal)


def _with_engine(use):
    def attempt(size):
        with Engine(":memory:") as engine:
            use(engine, size)

    return attempt


def _with_square(use, others=0):
    def attempt(size):
        with Square.in_memory("Limits.") as square:
            for number in range(others):
                square.join(f"p{number}")
            use(square, square.join("rei"), size)

    return attempt


def _deep(depth, wrap=lambda inner: [inner], core=0):
    return reduce(lambda inner, _: wrap(inner), range(depth), core)


def _token(size):
    token = str(Token("f", "r", "n"))
    Token.parse(token.ljust(size))


def _text_of(size):
    """A string whose JSON has this size."""
    return "x" * (size - 2)


def _strings_of(size):
    """A list whose JSON has this size."""
    whole, rest = divmod(size - 4, 1003)
    return ["x" * 1000] * whole + ["x" * rest]


def _object_with(properties):
    return {"type": "object", "properties": {str(number): {} for number in range(properties)}}


def _backfill(engine, size):
    engine.schedule("s", take(0), cron="* * * * *").pause()
    end = datetime(2020, 1, 1)
    engine.backfill("s", end - timedelta(minutes=size - 1), end, dry_run=True)


LIMITS = {
    "A stream's name": Limit(lambda size: _append("s" * size, Noted())),
    "An event": Limit(
        lambda size: _append("s", Noted("x" * (size - len('{"value":""}')))), 257 * MIB, 2048 * MIB
    ),
    "The nesting of an event's field": Limit(lambda size: _append("s", Noted(_deep(size))), 20_000),
    "The first line of an export": Limit(lambda size: _import(_HEADER, size - len(_HEADER)), 1 << 50),
    "Any other line of an export": Limit(lambda size: _import(_HEADER + b"\n", size), 1 << 50, 1280 * MIB),
    "A run's id": Limit(_with_engine(lambda engine, size: engine.start(take(0), id="i" * size))),
    "A run's labels": Limit(
        _with_engine(lambda engine, size: engine.start(take(0), labels={str(n): "v" for n in range(size)})),
        100_000,
    ),
    "A label's name": Limit(
        _with_engine(lambda engine, size: engine.start(take(0), labels={"n" * size: "v"}))
    ),
    "A label's value": Limit(
        _with_engine(lambda engine, size: engine.start(take(0), labels={"n": "v" * size}))
    ),
    "The name of a flow or an action": Limit(lambda size: Action.declare("n" * size)),
    "The name of a signal, a message or a deferred": Limit(lambda size: Deferred("n" * size)),
    "A message's key": Limit(
        _with_engine(lambda engine, size: engine.send(engine.start(waiting()).id, "n", 0, key="k" * size))
    ),
    "A schedule's name": Limit(
        _with_engine(lambda engine, size: engine.schedule("n" * size, take(0), cron="0 0 1 1 *"))
    ),
    "The times of one backfill": Limit(_with_engine(_backfill), 10**9),
    "A value": Limit(_with_engine(lambda engine, size: engine.run(give(size))), 100 * MIB, 1024 * MIB),
    "The nesting of an argument": Limit(
        _with_engine(lambda engine, size: engine.start(take(_deep(size)))), 20_000
    ),
    "The nesting of a result": Limit(
        _with_engine(lambda engine, size: engine.run(give_nested(size))), 20_000
    ),
    "The nesting of a signal or a message": Limit(
        _with_engine(lambda engine, size: engine.signal(engine.start(waiting()).id, "n", _deep(size))), 20_000
    ),
    "The nesting of a plan": Limit(lambda size: Graph.build(nested(size)), 5000),
    "A report of progress": Limit(_with_engine(lambda engine, size: engine.run(report(size)))),
    "The name of a run's stream": Limit(
        _with_engine(lambda engine, size: engine.run(write_items([2], "n" * size)))
    ),
    "An item of a stream": Limit(
        _with_engine(lambda engine, size: engine.run(write_items([size]))), 100 * MIB, 1024 * MIB
    ),
    "The uncommitted items of an attempt": Limit(
        _with_engine(
            lambda engine, size: engine.run(
                write_items([MIB - 2] * (size // MIB - 1) + [MIB + size % MIB - 2])
            )
        ),
        1 << 32,
        1024 * MIB,
    ),
    "The starts in a rate": Limit(lambda size: Action.declare("a", rate=(size, 60))),
    "The key of a limit": Limit(_with_engine(lambda engine, size: engine.run(keyed(size)))),
    "A run's priority": Limit(_with_engine(lambda engine, size: engine.run(keyed(1), priority=size))),
    "A capability's resource": Limit(
        lambda size: Action.declare("a", capabilities=["fs:read:" + "x" * size])
    ),
    "A token": Limit(_token),
    "A question's prompt": Limit(lambda size: ask(_text_of(size))),
    "A question's name": Limit(lambda size: ask("p", name=_text_of(size))),
    "A question's attempts": Limit(lambda size: ask("p", max_attempts=size)),
    "The options of a question": Limit(lambda size: select("p", list(map(str, range(size)))), 100_000),
    "An option": Limit(lambda size: select("p", [_text_of(size)])),
    "An answer, a context or a schema": Limit(lambda size: ask("p", context=_strings_of(size))),
    "The values in it": Limit(lambda size: ask("p", context=[0] * (size - 1)), 100_000),
    "Its nesting": Limit(lambda size: ask("p", context=_deep(size)), 20_000),
    "A string in it": Limit(lambda size: ask("p", context=_text_of(size))),
    "A key in it": Limit(lambda size: ask("p", context={_text_of(size): 0})),
    "The subschemas of a schema": Limit(lambda size: ask_json("p", _object_with(size - 1)), 100_000),
    "The nesting of subschemas": Limit(
        lambda size: ask_json("p", _deep(size, lambda inner: {"items": inner}, {})), 20_000
    ),
    "A body, a context or a hold's reason": Limit(_with_square(lambda _, rei, size: rei.express("b" * size))),
    "A participant's name": Limit(_with_square(lambda square, _, size: square.join("n" * size))),
    "The mentions in a say": Limit(
        _with_square(lambda _, rei, size: rei.express(" ".join(f"@p{n}" for n in range(size))), 30), 30
    ),
    "The names that one participant listens to": Limit(
        _with_square(lambda _, rei, size: [rei.listen(f"p{n}") for n in range(size)], 30), 30
    ),
    "A page of a catch or a command": Limit(_with_square(lambda _, rei, size: rei.catch(limit=size))),
    "The `max_depth` of `on_mention`": Limit(lambda size: on_mention("n", greet, max_depth=size)),
    "A search pattern": Limit(_with_square(lambda square, _, size: square.history(grep="p" * size))),
}


def stated():
    """Return the number that docs/reference/limits.md gives for each thing that is limited."""
    page = (ROOT / "docs" / "reference" / "limits.md").read_text().partition("\n## Memory")[0]
    row = r"^\| (.+?) \| (?:2\^(\d+) - 1|([\d,]+) ?(KiB|MiB)?).*\|$"
    units = {"": 1, "KiB": KIB, "MiB": MIB}
    return {
        what: 2 ** int(power) - 1 if power else int(digits.replace(",", "")) * units[unit]
        for what, power, digits, unit in re.findall(row, page, re.MULTILINE)
    }


def try_limits(tally, *, quickly):
    """Try each limit. This caps the memory of the process for good, so give it one of its own."""
    numbers = stated()
    for what, limit in LIMITS.items():
        most = numbers[what]
        for size in [limit.far] if quickly and limit.spare > USUAL_SPARE else [most, most + 1, limit.far]:
            tally.judge(_try(what, limit, size, is_allowed=size <= most))


def _try(what, limit, size, *, is_allowed):
    if (status := Path("/proc/self/status")).exists():  # Other systems do not enforce the cap.
        in_use = int(re.search(r"VmSize:\s*(\d+)", status.read_text())[1]) * KIB
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (in_use + limit.spare, ceiling))
    try:
        limit.attempt(size)
    except (FlowError, JournalError, SquareError, ValueError) as refusal:
        if is_allowed or len(str(refusal)) > 500:
            yield f"{what}: {size:,} was refused with {refusal!s:.500}"
    else:
        if not is_allowed:
            yield f"{what}: {size:,} was accepted"
