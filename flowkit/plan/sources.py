"""A function's source as it was when it was imported, reduced to what it means.

A deployment may replace a file under a running worker, so files are read when a declaration in them
is made, and not when a plan is built. The syntax tree is written out by hand because `ast.dump` and
`ast.unparse` change between Python versions.
"""

import ast
import linecache
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType
from typing import NamedTuple

_SNAPSHOTS = "__flowkit_sources__"
_WITHOUT_MEANING = frozenset(
    ("ctx", "kind", "type_comment", "annotation", "returns", "decorator_list", "type_params", "simple")
)

Definition = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef


class Meaning(NamedTuple):
    """What a function's source says, and the names and dotted names that it reads."""

    material: object
    names: frozenset[str]
    attributes: frozenset[tuple[str, str]]


class _Snapshot:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.meanings: dict[CodeType, Meaning | None] = {}

    @cached_property
    def definitions(self) -> dict[int, list[Definition]]:
        """The file's functions, by the line on which their code objects say they begin."""
        found: dict[int, list[Definition]] = {}
        try:
            tree = ast.parse("".join(self.lines))
        except (SyntaxError, ValueError):
            return found
        for node in ast.walk(tree):
            if isinstance(node, Definition):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found.setdefault(first, []).append(node)
        return found


def remember(function: FunctionType, *, refresh: bool) -> _Snapshot:
    """Keep a function's file as it is now, in the function's own module."""
    filename = function.__code__.co_filename
    snapshots: dict[str, _Snapshot] = function.__globals__.setdefault(_SNAPSHOTS, {})
    if refresh or filename not in snapshots:
        linecache.checkcache(filename)
        # `<string>` names every text given to `exec`, whatever the line cache holds for it.
        lines = [] if filename == "<string>" else linecache.getlines(filename, function.__globals__)
        if filename not in snapshots or snapshots[filename].lines != lines:
            snapshots[filename] = _Snapshot(lines)
    return snapshots[filename]


def meaning_of(function: FunctionType) -> Meaning | None:
    """Return what a function's source says, or nothing if it cannot be read."""
    code = function.__code__
    snapshot = remember(function, refresh=False)
    if code not in snapshot.meanings:
        node = _locate(code, snapshot.definitions.get(code.co_firstlineno, []))
        snapshot.meanings[code] = _meaning(node) if node else None
    return snapshot.meanings[code]


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that some code, or code within it, uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _locate(code: CodeType, candidates: list[Definition]) -> Definition | None:
    """Choose among a line's functions the innermost whose body holds all of the code's instructions."""
    named = [node for node in candidates if getattr(node, "name", "<lambda>") == code.co_name]
    if len(named) < 2:
        return named[0] if named else None
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line
        and end_line
        and column is not None
        and end_column
        and (line, column) != (end_line, end_column)
    ]
    holders = [
        node
        for node in named
        if isinstance(node, ast.Lambda)
        and spans
        and all(
            (node.body.lineno, node.body.col_offset) <= start
            and end <= (node.body.end_lineno or 0, node.body.end_col_offset or 0)
            for start, end in spans
        )
    ]
    return max(holders, key=lambda node: (node.lineno, node.col_offset), default=None)


def _meaning(node: Definition) -> Meaning:
    body = node.body if isinstance(node.body, list) else [node.body]
    within = [inner for statement in body for inner in ast.walk(statement)]
    return Meaning(
        [_serialise(node.args), _serialise(body)],
        frozenset(inner.id for inner in within if isinstance(inner, ast.Name)),
        frozenset(
            (inner.value.id, inner.attr)
            for inner in within
            if isinstance(inner, ast.Attribute) and isinstance(inner.value, ast.Name)
        ),
    )


def _serialise(node: object) -> object:
    if isinstance(node, list):
        return [_serialise(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", *_pieces_of(node)]
    if isinstance(node, ast.Constant):
        value = node.value
        return [type(value).__name__, value.hex() if isinstance(value, float) else ascii(value)]
    if isinstance(node, ast.AST):
        fields = sorted(
            (name, value) for name, value in ast.iter_fields(node) if name not in _WITHOUT_MEANING
        )
        return [
            type(node).__name__,
            *([name, _serialise(value)] for name, value in fields if value not in (None, [])),
        ]
    return node


def _pieces_of(text: ast.JoinedStr) -> list[object]:
    """Versions differ in where they split an f-string's literal text, and in keeping empty pieces."""
    pieces: list[object] = []
    for value in text.values:
        if not isinstance(value, ast.Constant):
            pieces.append(_serialise(value))
        elif literal := str(value.value).encode("unicode_escape").decode():
            pieces.append(f"{pieces.pop()}{literal}" if pieces and isinstance(pieces[-1], str) else literal)
    return pieces


def _is_docstring(node: object) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )
