"""Fuzzing our own parsers: good samples are mangled at random, and each must be read rightly or refused.

A refusal is one of our errors, in a short message that cannot drive a terminal. Any other exception
is a fault, and so is an accepted input that does not mean what the parser said.
"""

import io
import json
import random
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import apsw

from flowkit import Engine, FlowError, action
from flowkit.authority.capabilities import Pattern, pattern_fault
from flowkit.runs.tokens import Token
from journal import Journal, JournalError
from journal.common.durations import parse_duration
from journal.transfer import export_log, import_log
from square import Square, SquareError
from square.cli.arguments import duration_ms, parse_time
from square.legacy import export, migrate
from square.reading.doctor import doctor
from square.rules.names import activity_id, parse_id
from tools.harness.bank import deposit, envelopes
from tools.harness.old_squares import old_state, write_v1

_SPLINTERS = [
    *"\0\n\r\t \x1b\x7f\x85\xa0\u2028\u202e\ufeff\ufe0f\u200d\ufdd0\ud800\udcff@`/\\:*?[]{}\"'%_-+=.,eE09",
    *("\r\n", "..", "**", "```", "İ", "ß", "٣", "²", "é", "e\u0301", "👍🏽", "1e999", "-1", "null", "nan"),
    *("9" * 19, "9" * 400, "9" * 5000, "[" * 3000, "a" * 5000, "\\ud800", "\\u0000"),
]
_ODDITIES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**53,
    1e300,
    "",
    "\0",
    "\ud800",
    "\x1b[2J",
    "act/1",
    [],
    [[]],
    {},
    {"": {}},
]
_LONGEST_REFUSAL = 1000
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Controls, line breaks, changes of direction, and what cannot be encoded."""


def mangle_text(text, chance):
    for _ in range(chance.choice([1, 1, 2, 4])):
        start = chance.randint(0, len(text))
        end = min(len(text), start + chance.choice([0, 0, 1, 1, 5, 200]))
        middle = chance.choice(
            [chance.choice(_SPLINTERS)] * 3 + ["", text[start:end] * 2, text[start:end].upper()]
        )
        text = text[:start] + middle + text[end:]
    return text


def mangle_json(value, chance):
    """Replace, drop or repeat one part, however deep."""
    if not isinstance(value, list | dict) or not value or chance.random() < 0.05:
        return (
            mangle_text(value, chance)
            if isinstance(value, str) and chance.random() < 0.5
            else chance.choice(_ODDITIES)
        )
    parts = list(value.items() if isinstance(value, dict) else enumerate(value))
    index = chance.randrange(len(parts))
    key, part = parts[index]
    changed = [(key, mangle_json(part, chance))]
    parts[index : index + 1] = chance.choice(
        [changed] * 8 + [[], [(key, part), (mangle_text(str(key), chance), part)]]
    )
    return dict(parts) if isinstance(value, dict) else [part for _, part in parts]


class Parser(NamedTuple):
    read: Callable[..., None]
    """Takes an input and a path that is free. It asserts whatever must hold of an input that it accepts."""
    samples: Callable[[], Sequence[Any]]
    mangle: Callable[[Any, random.Random], Any] = mangle_text
    cost: int = 1
    """Roughly how many of the cheapest parser's inputs one of this one's is worth."""


def fuzz(name, folder, tally, *, seed, effort):
    parser, chance = PARSERS[name], random.Random(seed)

    def attempt(given, path):
        try:
            parser.read(given, path)
            tally.seen["accepted"] += 1
        except (FlowError, JournalError, SquareError, _Refusal) as refusal:
            tally.seen["refused"] += 1
            if len(message := str(refusal)) > _LONGEST_REFUSAL or _UNSAFE.search(message):
                yield f"{given!a:.300} was refused with {message!a:.300}"
        except Exception as error:
            yield f"{given!a:.300} raised {error!a:.300}"
        path.unlink(missing_ok=True)

    for sample in parser.samples():
        parser.read(sample, folder / "sample")
        (folder / "sample").unlink(missing_ok=True)
    for _ in range(effort // parser.cost):
        tally.judge(attempt(parser.mangle(chance.choice(parser.samples()), chance), folder / "given"))


class _Refusal(Exception):
    """For a parser that refuses in some other way than by one of our errors."""


@action
def idle() -> None:
    pass


def _run_id(text, _):
    with Engine(":memory:", worker=False) as engine:
        assert engine.start(idle(), id=text).id == text
        assert [run.id for run in engine.runs()] == [engine.handle(text).id]


def _activity_id(text, _):
    assert activity_id(parse_id(text)) == text


def _token(text, _):
    token = Token.parse(text)
    assert Token.parse(str(token)) == token


def _duration(text, _):
    try:
        assert parse_duration(text) >= timedelta(0)
    except ValueError as error:
        raise _Refusal(error) from None


def _square_duration(text, _):
    assert duration_ms(text) > 0


def _square_time(text, _):
    assert abs(parse_time(text, 0)) < 2**63


def _mentions(body, _):
    with Square.in_memory("Fuzz.") as square:
        rei, _, _ = map(square.join, ("rei", "aoi", "İpek/👍🏽"))
        said = rei.express(body).activity
        assert all(f"@{name}".lower() in body.lower() for name in said.mentions)
        assert square.history(limit=1) == [said]


def _capability(text, _):
    pattern, fault = Pattern.parse(text), pattern_fault(text)
    assert (pattern is None) != (fault is None)
    if pattern is None:
        raise _Refusal(fault)
    assert Pattern.parse(str(pattern)) == pattern
    # What one pattern plainly covers, it must grant.
    for outer in map(Pattern.parse, ("fs:write:dist/**", "net:*:https://example.com/**")):
        for request in {pattern.resource, re.sub(r"\*+|\?", "x", pattern.resource)}:
            if outer.covers(pattern) and pattern.matches(pattern.operation, request):
                assert outer.matches(pattern.operation, request)


def _migrates(path):
    before = path.read_bytes()
    try:
        migrate(path)
    except SquareError:
        assert path.read_bytes() == before
        raise
    assert doctor(path).clean
    with Square.open(path) as square:
        square.history()
        square.status()


def _version_1(state, path):
    _migrates(write_v1(path, json.dumps(state)))


def _version_1_text(text, path):
    _migrates(write_v1(path, text.encode(errors="replace").decode()))


def _version_2(change, path):
    """Put one odd value in one cell of a sound file, whatever its constraints say."""
    with Square.in_memory("Fuzz.") as square:
        rei, aoi = square.join("rei"), square.join("aoi")
        aoi.express("yes", reply=rei.express("@aoi hello").activity.id)
        aoi.catch()
        export(square, path)
    if change is not None:
        chance = random.Random(change)
        with closing(apsw.Connection(str(path))) as file:
            table = chance.choice(["square_meta", "activities", "activities", "receipts"])
            column = chance.choice(file.execute("SELECT name FROM pragma_table_info(?)", [table]).get)
            old = chance.choice(file.execute(f"SELECT {column} FROM {table}").fetchall())[0]
            texts = (mangle_text(str(old), chance), json.dumps(chance.choice(_ODDITIES)))
            new = chance.choice(
                [*(text.encode(errors="replace").decode() for text in texts), -1, 1e300, b"\xff"]
            )
            file.execute("PRAGMA ignore_check_constraints = ON")
            with suppress(apsw.ConstraintError, apsw.MismatchError):
                file.execute(f"UPDATE {table} SET {column} = ? WHERE {column} IS ?", [new, old])
    _migrates(path)


@cache
def _an_export():
    with Journal(":memory:") as journal:
        for account in ("a", "é", "b", "a"):
            deposit(journal, account, 1, 2)
        with journal.write() as tx:
            tx.prune(["account/b"])
        export_log(journal, file := io.BytesIO())
        return file.getvalue().decode(), envelopes(journal)


def _import(text, _):
    with Journal(":memory:") as journal:
        try:
            import_log(io.BytesIO(text.encode(errors="surrogatepass")), journal)
        except JournalError:
            assert envelopes(journal) == []
            raise
        assert envelopes(journal) == _an_export()[1]


def _import_lines(lines, path):
    _import("\n".join(map(json.dumps, lines if isinstance(lines, list) else [lines])), path)


PARSERS = {
    "run ids": Parser(_run_id, lambda: ["order-1", "nightly@2026-03-01T02:30:00+01:00"], cost=100),
    "activity ids": Parser(_activity_id, lambda: ["act/0", "act/9007199254740991"]),
    "tokens": Parser(_token, lambda: [str(Token("ship", "order-1", "é"))]),
    "durations": Parser(_duration, lambda: ["30s", "90d", "12h"]),
    "the square's durations": Parser(_square_duration, lambda: ["30m", "500ms"]),
    "the square's times": Parser(_square_time, lambda: ["-2h", "2030-01-31 09:00 +01:00", "0002-01-01"]),
    "mentions": Parser(_mentions, lambda: ["@aoi, see `@nobody` and a@b", "@İpek/👍🏽 and @AOI"], cost=50),
    "capability patterns": Parser(
        _capability, lambda: ["*", "fs:write:dist/a/../*.js", "net:get:https://example.com/?/**"], cost=2
    ),
    "version 1 squares": Parser(_version_1, lambda: [old_state()], mangle_json, cost=100),
    "version 1 squares, as text": Parser(_version_1_text, lambda: [json.dumps(old_state())], cost=100),
    "version 2 squares": Parser(
        _version_2, lambda: [None], lambda _, chance: chance.getrandbits(32), cost=200
    ),
    "exports": Parser(_import, lambda: [_an_export()[0]], cost=10),
    "exports, as JSON": Parser(
        _import_lines, lambda: [list(map(json.loads, _an_export()[0].splitlines()))], mangle_json, cost=10
    ),
}
