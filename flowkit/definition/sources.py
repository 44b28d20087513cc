"""A function's source as it was when it was imported, reduced to what it means.

A deployment may replace a file under a running worker, so files are read when a declaration in them
is made, and not when a plan is built. The syntax tree is written out by hand because `ast.dump` and
`ast.unparse` change between Python versions.
"""

import ast
import builtins
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from flowkit.sites import STANDARD_LIBRARY

_SNAPSHOTS = "__flowkit_sources__"
_LAST_RUN = "__flowkit_module_code__"
_IGNORED_FIELDS = frozenset(
    ("ctx", "kind", "type_comment", "annotation", "returns", "decorator_list", "type_params", "simple")
)

# These are not always under `site-packages`: a checkout of this project, and an editor's debugger.
_NEVER_AUTHORS = ("flowkit.", "journal.", "projections.", "debugpy.", "pydev", "_pydev")

_declaring_packages: set[str] = set()

Definition = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef

UNKNOWN: Any = object()
"""The value of an expression that could be found only by running it."""


class Meaning(NamedTuple):
    """What a function's source says, and the names and dotted names that it reads."""

    material: object
    names: frozenset[str]
    attributes: frozenset[tuple[str, str]]


class _Snapshot:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.meanings: dict[CodeType, Meaning | None] = {}
        self.sources: dict[ast.AST, Source] = {}

    @cached_property
    def tree(self) -> ast.Module:
        try:
            tree = _parse("".join(self.lines))
        except (SyntaxError, ValueError, RecursionError):
            tree = ast.Module([], [])
        # Its nodes are compared by identity, so threads that get here together must agree on one tree.
        kept: ast.Module = vars(self).setdefault("tree", tree)
        return kept

    @cached_property
    def definitions(self) -> dict[int, list[Definition]]:
        """The file's functions, by the line on which their code objects say they begin."""
        found: dict[int, list[Definition]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, Definition):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found.setdefault(first, []).append(node)
        return found


def remember(function: FunctionType) -> None:
    """Tie a function, and those within it, to its file as it was when its module last ran."""
    code, namespace = function.__code__, function.__globals__
    snapshots = _snapshots_of(namespace)
    if code not in snapshots:
        snapshot = _snapshot_of(code, namespace, reread=_module_is_rerun(function))
        snapshots.update(dict.fromkeys(_codes_in(code), snapshot))
        _declaring_packages.add((function.__module__ or "").partition(".")[0])


def _is_authors(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether code is the author's: it is not installed, or its package declares flows or actions."""
    module = str(namespace.get("__name__"))
    if module.startswith(_NEVER_AUTHORS) or "__flowkit_library__" in namespace:
        return False
    file = str(namespace.get("__file__") or code.co_filename)  # Generated code has only its module's file.
    installed = file.startswith(STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file
    return not installed or module.partition(".")[0] in _declaring_packages


def _snapshots_of(namespace: dict[str, Any]) -> dict[str | CodeType, _Snapshot]:
    """Return a module's snapshots by file name, and by code object, since that outlives a reload."""
    snapshots: dict[str | CodeType, _Snapshot] = namespace.setdefault(_SNAPSHOTS, {})
    return snapshots


def _snapshot_for(code: CodeType, namespace: dict[str, Any]) -> _Snapshot:
    return _snapshots_of(namespace).get(code) or _snapshot_of(code, namespace, reread=False)


def _snapshot_of(code: CodeType, namespace: dict[str, Any], *, reread: bool) -> _Snapshot:
    filename, snapshots = code.co_filename, _snapshots_of(namespace)
    if reread or filename not in snapshots:
        linecache.checkcache(filename)
        # `<string>` names every text given to `exec`, whatever the line cache holds for it.
        lines = [] if filename == "<string>" else linecache.getlines(filename, namespace)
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
    snapshot = _snapshot_for(code, function.__globals__)
    if code not in snapshot.meanings:
        node = _definition_of(function)
        snapshot.meanings[code] = _meaning(node) if node else None
    return snapshot.meanings[code]


def _definition_of(function: FunctionType) -> Definition | None:
    """Return a function's syntax tree, or nothing if its source cannot be read."""
    code = function.__code__
    return _locate(code, _snapshot_for(code, function.__globals__).definitions.get(code.co_firstlineno, []))


class Source:
    """One outermost function or statement of the author's, and what the names in it stand for."""

    def __init__(self, tree: ast.AST, file: str, namespace: dict[str, Any]) -> None:
        self.tree, self.file, self._namespace = tree, file, namespace
        self._times_bound: Counter[str] = Counter()
        self._functions: dict[str, Definition] = {}
        self._by_end: dict[tuple[int | None, int | None], ast.AST] = {}
        self.irregular_names: set[str] = set()
        """Those that a pattern or an `except` binds, or that another function may assign."""
        for node in ast.walk(tree):
            match node:
                case ast.Name(name, ast.Store()) | ast.arg(name):
                    self._times_bound[name] += 1
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    self._times_bound[name] += 1
                    if not node.decorator_list and node is not tree:  # That one may be a method.
                        self._functions[name] = node
                case ast.Global(names) | ast.Nonlocal(names):
                    self.irregular_names.update(names)
                case ast.MatchAs(name=str(name)) | ast.ExceptHandler(name=str(name)):
                    self.irregular_names.add(name)
                case ast.Attribute() | ast.Call() | ast.MatchClass():
                    self._by_end[node.end_lineno, node.end_col_offset] = node

    def expression_at(self, frame: FrameType) -> ast.AST | None:
        """Return the attribute, call or class pattern at which a frame is."""
        _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        return self._by_end.get((line, column))  # Versions of Python differ on where it begins.

    def value_of(self, node: ast.AST) -> Any:
        """Return the value of an expression that reads no local. A local function gives its definition."""
        return value_of(node, self._look_up)

    def _look_up(self, name: str) -> Any:
        if name in self._times_bound:
            return self._functions.get(name, UNKNOWN) if self._times_bound[name] == 1 else UNKNOWN
        return self._namespace.get(name, vars(builtins).get(name, UNKNOWN))


def source_around(code: CodeType, namespace: dict[str, Any]) -> Source | None:
    """Return the source that holds some code, unless that is a library's."""
    if not _is_authors(code, namespace):
        return None
    snapshot = _snapshot_for(code, namespace)
    tree = snapshot.tree if code.co_name == "<module>" else _statement_at(code.co_firstlineno, snapshot.tree)
    if tree not in snapshot.sources:
        snapshot.sources[tree] = Source(tree, code.co_filename, namespace)
    return snapshot.sources[tree]


def _statement_at(line: int, parent: ast.Module | ast.ClassDef) -> ast.AST:
    found = next((each for each in parent.body if line <= (each.end_lineno or 0)), None)
    return _statement_at(line, found) if isinstance(found, ast.ClassDef) else found or parent


def find_parameter(
    function: object, slot: int | str, caller: Source | None = None
) -> tuple[Source, ast.arg] | None:
    """Return the parameter with some position or name, of a function or of a definition within `caller`."""
    source = caller
    if type(function) is FunctionType:
        source = source_around(function.__code__, function.__globals__)
        function = source and _definition_of(function)
    if source is None or not isinstance(function, Definition):
        return None
    positional = function.args.posonlyargs + function.args.args
    parameters: dict[int | str, ast.arg] = {each.arg: each for each in positional + function.args.kwonlyargs}
    parameters.update(enumerate(positional))
    return (source, parameters[slot]) if slot in parameters else None


def value_of(node: ast.AST, look_up: Callable[[str], Any]) -> Any:
    """Return the value of a constant or a dotted name, or a tuple for a list or a union of those."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return look_up(name)
        case ast.Attribute() if issubclass(type(owner := value_of(node.value, look_up)), type | ModuleType):
            return getattr(owner, node.attr, UNKNOWN)
        case ast.Tuple(parts) | ast.List(parts):
            return tuple(value_of(part, look_up) for part in parts)
        case ast.BinOp(left, ast.BitOr(), right):
            return value_of(left, look_up), value_of(right, look_up)
    return UNKNOWN


def identifiers_in(*nodes: ast.AST, context: type = ast.expr_context, after_line: int = 0) -> set[str]:
    """Return the variables that some syntax mentions, or with `ast.Store` those that it assigns."""
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, context) and name.lineno > after_line}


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
    """Return an f-string's parts, with adjacent text joined, since Python's versions split it differently."""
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


def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SystemError:  # Some releases of Python 3.11 fail so if a finalizer parses anything meanwhile.
        return ast.parse(text)
