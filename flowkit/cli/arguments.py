"""Reading the values that people type, save or pipe."""

import io
import os
import re
from typing import Any

import click
import msgspec

from flowkit.errors import Refused
from flowkit.runs.questions import Question
from flowkit.values.codec import is_too_deep
from flowkit.values.encoding import MAX_VALUE_BYTES
from journal.cli.commands import repeated_key
from journal.common.terminal import one_line
from journal.core.sizes import MAX_DEPTH, TOO_DEEP

SOURCES = "inline, @FILE, or - for standard input"

_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def _text_of(given: str, what: str) -> str:
    """Return the text that an argument holds or points to, with no byte order mark and Unix line ends."""
    if given == "-" or (given.startswith("@") and not given.startswith("@@")):
        data = _read(given.removeprefix("@"), what)
    else:
        data = os.fsencode(given.removeprefix("@"))
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise _invalid(f"{what} is not UTF-8: save it in that encoding") from None


def json_of(given: str, what: str, max_depth: int = MAX_DEPTH) -> bytes:
    """Return the JSON that an argument holds or points to, unparsed, so that no number is rounded."""
    text = _text_of(given, what)
    if not text.strip():
        raise _invalid(f"{what} is empty: give JSON, {SOURCES}")
    try:
        if is_too_deep(text, max_depth):
            raise _invalid(f"{what} is not JSON that can be stored: {TOO_DEEP}")
        repeated = repeated_key(text)
    except msgspec.DecodeError as error:
        raise _invalid(f"{what} is not JSON{_diagnosis(given, text.encode(), error)}") from None
    if repeated is not None:
        raise _invalid(f"{what} has the key {one_line(repr(repeated), 60)} twice: keep one")
    return text.encode()


def _diagnosis(given: str, data: bytes, error: Exception) -> str:
    """Return the end of the message about malformed JSON: the likely mistake, and how to mend it."""
    if given.endswith(".json") and not given.startswith("@"):
        return f": to read that file, write @{one_line(given, 200)}"
    if b"\0" in data:
        return ": save it as UTF-8"
    placed = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
    if placed is None:
        return f" ({error}): check that every bracket and quote is closed"
    cause, offset = placed[1], int(placed[2])
    line, found = data.count(b"\n", 0, offset) + 1, data[offset : offset + 20].partition(b"\n")[0]
    if "comma" in cause or found.startswith((b"`", b"/", b"#")):
        fix = "it allows no trailing comma, comment or code fence"
    else:
        fix = """names and text take straight double quotes, as in '{"to": "Oslo"}' or '"Oslo"'"""
    return f" ({cause} on line {line}, at {found.decode(errors='ignore')!r}): {fix}"


def value_of(given: str, what: str) -> Any:
    """Return the value of some JSON."""
    return msgspec.json.decode(json_of(given, what))


def answer_of(question: Question, given: str) -> Any:
    """Return the answer that an argument gives to a question, or refuse it."""
    options = question.options or ()
    if given == "ANSWER" and given not in options:  # A printed command, pasted as it stood.
        raise Refused("answer_invalid", "the word ANSWER stands for your answer: write that in its place")
    answer: Any
    if question.kind == "json":
        answer = value_of(given, "the answer")
    else:
        answer = given if given in options else _text_of(given, "the answer").rstrip("\n")
    if question.kind == "confirm":
        answer = _one_of(_YES_OR_NO, answer, "yes or no")
    elif question.kind == "select" and answer not in options:
        numbered = {str(number): option for number, option in enumerate(options, 1)}
        folded = [option.strip().casefold() for option in options]
        named = {
            name: option for name, option in zip(folded, options, strict=True) if folded.count(name) == 1
        }
        choices = one_line(", ".join(map(repr, options)), 300)
        answer = _one_of(numbered | named, answer, f"one of {choices}, or its number")
    if fault := question.rejection_reason(answer):
        raise Refused("answer_invalid", fault)
    return answer


def _one_of(meanings: dict[str, Any], text: str, expected: str) -> Any:
    try:
        return meanings[text.strip().casefold()]
    except KeyError:
        shown = one_line(repr(text), 60)
        raise Refused("answer_invalid", f"the answer must be {expected}, not {shown}") from None


def _read(path: str, what: str) -> bytes:
    try:
        # The shell leaves a tilde alone after the @.
        with click.open_file(os.path.expanduser(path), "rb") as file:  # noqa: PTH111
            data: bytes = file.read(MAX_VALUE_BYTES + 1)
    except OSError as error:
        message = (
            f"{what}: the file {path!r} cannot be read ({error.strerror}); text that starts with @ takes two"
        )
        raise _invalid(message) from None
    if len(data) > MAX_VALUE_BYTES:
        raise _invalid(
            f"{what} is over the limit of {MAX_VALUE_BYTES >> 20} MiB: pass the path of a file instead"
        )
    return data


def _invalid(message: str) -> Refused:
    return Refused("invalid_input", message)
