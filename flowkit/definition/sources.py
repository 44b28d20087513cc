"""A function's source as it was when it was imported, reduced to what it means.

A deployment may replace a file under a running worker, so files are read when a declaration in them
is made, and not when a plan is built. The syntax tree is written out by hand because `ast.dump` and
`ast.unparse` change between Python versions.
"""

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_SNAPSHOTS = "__flowkit_sources__"
_LAST_RUN = "__flowkit_module_code__"
_IGNORED_FIELDS = frozenset(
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


def remember(function: FunctionType) -> None:
    """Tie a function, and those within it, to its file as it was when its module last ran."""
    snapshots = _snapshots_of(function)
    if function.__code__ not in snapshots:
        snapshot = _snapshot_of(function, reread=_module_is_rerun(function))
        snapshots.update(dict.fromkeys(_codes_in(function.__code__), snapshot))


def _snapshots_of(function: FunctionType) -> dict[str | CodeType, _Snapshot]:
    """Return a module's snapshots by file name, and by code object, since that outlives a reload."""
    snapshots: dict[str | CodeType, _Snapshot] = function.__globals__.setdefault(_SNAPSHOTS, {})
    return snapshots


def _snapshot_of(function: FunctionType, *, reread: bool) -> _Snapshot:
    filename, snapshots = function.__code__.co_filename, _snapshots_of(function)
    if reread or filename not in snapshots:
        linecache.checkcache(filename)
        # `<string>` names every text given to `exec`, whatever the line cache holds for it.
        lines = [] if filename == "<string>" else linecache.getlines(filename, function.__globals__)
        if filename not in snapshots or snapshots[filename].lines != lines:
            snapshots[filename] = _Snapshot(lines)
    return snapshots[filename]


def _module_is_rerun(function: FunctionType) -> bool:
    """Whether the top level of its module has begun to run since the last look, as on a reload."""
    frame: Any = sys._getframe(1)
    while frame and not (frame.f_globals is function.__globals__ and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if frame is None:
        return False
    # A script's top level may go on for days, so each run of it reads the file just once.
    is_new = function.__globals__.get(_LAST_RUN) is not frame.f_code
    function.__globals__[_LAST_RUN] = frame.f_code
    return is_new


def meaning_of(function: FunctionType) -> Meaning | None:
    """Return what a function's source says, or nothing if it cannot be read."""
    code = function.__code__
    snapshot = _snapshots_of(function).get(code) or _snapshot_of(function, reread=False)
    if code not in snapshot.meanings:
        node = _locate(code, snapshot.definitions.get(code.co_firstlineno, []))
        snapshot.meanings[code] = _meaning(node) if node else None
    return snapshot.meanings[code]


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that some code, or code within it, uses."""
    for inner in _codes_in(code):
        yield from inner.co_names


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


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
        fields = sorted((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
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
