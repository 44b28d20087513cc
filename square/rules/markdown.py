"""Telling a body's prose from its code, in time linear in its length.

The rules are CommonMark's, with the liberties that people take in a chat: a fence may be indented by any
amount, and one of backticks may open or close at the end of a line of text. Indenting alone makes no code.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE_END = re.compile(r"\r\n?|\n")
_OPENING = re.compile(r"((?:[\s>]|[-+*]\s|\d{1,9}[.)]\s)*+)(?:(`{3,}+)([^`]*+)|(~{3,}+)([^~]*+))")
_OPENING_AFTER_TEXT = re.compile(r"(`{3,}+)[\w+-]*+\s*+$")
_CLOSING = re.compile(r"([\s>]*+)(`++|~++)\s*+")
_CLOSING_AFTER_CODE = re.compile(r"(?<!`)(`{3,}+)\s*+(?=$|@)")
_NEW_PARAGRAPH = re.compile(r"[\s>]*+(?:$|(?:[-+*]|\d{1,9}[.)]|#{1,6})\s)")
_CLOSING_INDENT = 3


class Parts(NamedTuple):
    """What a body holds outside code, and what may or may not be meant as code."""

    prose: list[str]
    unclear: str
    """What follows a fence that is never closed, and paragraphs between backticks that may be strays."""


def split(body: str) -> Parts:
    """Return the stretches of a body that are not code."""
    paragraphs: list[list[str]] = [[]]
    unclear: list[str] = []
    is_in_span = False  # Of three backticks, so that the next three close it and open no fence.
    lines = iter(_LINE_END.split(body))
    for line in lines:
        if _NEW_PARAGRAPH.match(line):
            paragraphs.append([])
            is_in_span = False
        if opening := _OPENING.fullmatch(line):
            paragraphs.append([opening[3] or opening[5] or ""])
            code, rest = _read_fenced(lines, opening[2] or opening[4], len(opening[1]))
        elif not is_in_span and (late := _OPENING_AFTER_TEXT.match(line, line.find("```"))):
            paragraphs[-1].append(line[: late.start()])
            code, rest = _read_fenced(lines, late[1], late.start())
        else:
            is_in_span ^= line.count("```") % 2 == 1
            paragraphs[-1].append(line)
            continue
        if rest is None or (not opening and not all(map(str.strip, code))):
            unclear += code
        paragraphs.append([rest or ""])
        is_in_span = False
    prose = [stretch for paragraph in paragraphs for stretch in _outside_spans("\n".join(paragraph))]
    return Parts(prose, "\n".join(unclear))


def closing_runs(runs: list[tuple[int, int]]) -> dict[int, int]:
    """Return, for each run of backticks that has one, the number of the next run of its length."""
    closers: dict[int, int] = {}
    latest: dict[int, int] = {}
    for number, (start, end) in enumerate(runs):
        if end - start in latest:
            closers[latest[end - start]] = number
        latest[end - start] = number
    return closers


def _read_fenced(lines: Iterator[str], fence: str, indent: int) -> tuple[list[str], str | None]:
    """Take the lines of a fenced block, and what follows it on its last line: None if it is not closed."""
    code: list[str] = []
    for line in lines:
        if alone := _CLOSING.fullmatch(line):
            if alone[2].startswith(fence) and len(alone[1]) <= indent + _CLOSING_INDENT:
                return code, ""
        elif (late := _CLOSING_AFTER_CODE.search(line)) and late[1] == fence:
            return [*code, line[: late.end()]], line[late.end() :]
        code.append(line)
    return code, None


def _outside_spans(paragraph: str) -> Iterator[str]:
    runs = [run.span() for run in re.finditer("`+", paragraph)]
    closers = closing_runs(runs)
    at = number = 0
    while number < len(runs):
        start = runs[number][0]
        if number in closers and paragraph[start - 1 : start] != "\\":
            yield paragraph[at:start]
            number = closers[number]
            at = runs[number][1]
        number += 1
    yield paragraph[at:]
