"""Parsing a reply as the answer to a flow's question, and telling people how to reply."""

import re
from collections.abc import Sequence

import msgspec

from square.rules.names import activity_id

YES = {
    "yes",
    "y",
    "yep",
    "yeah",
    "ok",
    "okay",
    "sure",
    "true",
    "approve",
    "approved",
    "confirm",
    "confirmed",
    "lgtm",
    "👍",
}
NO = {"no", "n", "nope", "false", "deny", "denied", "reject", "rejected", "decline", "declined", "👎"}

_DECORATION = " \t\n.,!:;*_`'\"“”‘’"  # noqa: RUF001
_END_OF_WORD = re.compile(r"[\s,;:\N{EM DASH}\N{EN DASH}]+")
_FENCED = re.compile(r"(`{3,})[a-z]*\r?\n(.*)\n\1|`(.*)`", re.DOTALL)


class UnclearAnswer(ValueError):
    """The text is no answer of the kind that was asked for."""


def how_to_answer(kind: str, index: int) -> str:
    """Return the line that tells a reader what to reply, and by which command."""
    what, example = {
        "ask": ("your answer", "'...'"),
        "confirm": ("yes or no", "yes"),
        "select": ("an option or its number", "1"),
        "json": ("JSON", "'{...}'"),
    }[kind]
    return f"Reply with {what}: square express --reply {activity_id(index)} {example}"


def read_answer(body: str, kind: str, options: Sequence[str], asker: str) -> object:
    """Return the value that a reply stands for. It may begin by addressing whoever asked."""
    text = re.sub(rf"(?i)\A@{re.escape(asker)}[,:]?\s+", "", body.strip())
    if kind == "confirm":
        return _yes_or_no(text)
    if kind == "select":
        return _option(text, options)
    return _json(text) if kind == "json" else text


def read_result(text: str, kind: str) -> object:
    """Return the value that a task's result stands for."""
    if not text:
        raise UnclearAnswer('nothing follows "Result:"')
    return _json(text) if kind == "json" else text


def _yes_or_no(text: str) -> bool:
    word = _END_OF_WORD.split(text.strip(_DECORATION), maxsplit=1)[0].strip(_DECORATION).lower()
    if word not in YES | NO:
        raise UnclearAnswer("it must begin with yes or no")
    return word in YES


def _option(text: str, options: Sequence[str]) -> str:
    if text in options:
        return text
    bare = text.strip(_DECORATION)
    alike = [option for option in options if option.strip(_DECORATION).casefold() == bare.casefold()]
    if len(alike) == 1:
        return alike[0]
    numbered = {str(number): option for number, option in enumerate(options, 1)}
    if alike or bare not in numbered:
        raise UnclearAnswer(f"it must be one of the options, or a number from 1 to {len(options)}")
    return numbered[bare]


def _json(text: str) -> object:
    fenced = _FENCED.fullmatch(text)
    try:
        return msgspec.json.decode((fenced[2] or fenced[3] or "") if fenced else text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UnclearAnswer(f"it is not JSON ({error})") from None
