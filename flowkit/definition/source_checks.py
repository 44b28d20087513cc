"""Refuses `is`, `type` and `match` on a reference, by finding them in the author's source.

Python gives an object no say in `is`, `type(x)` or most `match` patterns, so `if user.output is None` would
take the wrong arm. A search starts where a reference really enters the author's code, at a `.output` or a
parameter, and reads that code once from top to bottom. What it finds is cached.

It follows attributes, items, local names, lists, dicts, records, nested functions, and plain helpers called
by name, into them and back out. Where it is unsure it lets the program through: what a library has handled, a
name that differs between paths, and a parameter that is tested only under a condition on some other local.
"""

import ast
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import pairwise, permutations
from types import CodeType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import NamedTuple, Self

from flowkit.definition import references, sources
from flowkit.definition.declared_types import may_be
from flowkit.definition.references import NodeBase, Reference, Template
from flowkit.definition.sources import UNKNOWN, Source, find_parameter, identifiers_in
from flowkit.sites import Site

_EVERY = object()  # In place of an index: all of a list's members.
_EVERY_VALUE = "*"  # In place of a key: all of a dict's values.
_MOST_VERDICTS = 20_000
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


class _Trail(NamedTuple):
    """How an expression is related to the reference that is being followed."""

    within: tuple[object, ...] = ()  # Where the expression holds it. Empty if it is the reference.
    steps: tuple[object, ...] = ()  # The attributes and items that have been taken of the reference.
    may_be_plain: bool = False  # Whether the same code may be meant for plain values too.
    is_class: bool = False  # Whether the expression is `type(...)` of it.

    def inside(self, key: object) -> Self:
        return self._replace(within=(key, *self.within))

    def part(self, key: object) -> Self | None:
        if not self.within:
            return self._replace(steps=(*self.steps, key))
        return (
            self._replace(within=self.within[1:]) if self.within[0] in (_EVERY, _EVERY_VALUE, key) else None
        )

    def member(self) -> Self | None:
        if not self.within or isinstance(self.within[0], str):
            return None
        is_mixed = self.within[0] is not _EVERY
        return self._replace(within=self.within[1:], may_be_plain=self.may_be_plain or is_mixed)


_Test = tuple[Site, _Trail, object]  # Where, of what, and the value that `is` compares it with, or `UNKNOWN`.
_EMPTY_LIST = _Trail(within=("",))  # It holds no reference yet, but one may be appended.


class _Verdict(NamedTuple):
    tests: list[_Test]
    returned: list[_Trail]
    code: CodeType
    """Kept so that its id is not reused."""


# A key has the id of the code, which is slow to hash.
_verdicts: dict[tuple[object, ...], _Verdict] = {}
_last_harmless: dict[int, CodeType] = {}  # By the offset of a `.output`, to spare each step making a key.


def check_output(node: NodeBase, frame: FrameType) -> None:
    """Refuse what the code that is reading `node.output`, and its callers, would go on to test."""
    if _last_harmless.get(frame.f_lasti) is frame.f_code:
        return
    verdict = _verdict_at(frame, _Trail(), None)
    if verdict.tests or verdict.returned:
        _judge_outwards(verdict, frame, Reference(node))
    else:
        _last_harmless[frame.f_lasti] = frame.f_code


def _judge_outwards(verdict: _Verdict, frame: FrameType, reference: Reference) -> None:
    _judge(verdict.tests, reference)
    if caller := frame.f_back:
        for trail in verdict.returned:
            _judge_outwards(_verdict_at(caller, trail, frame.f_code.co_name), caller, reference)


def _verdict_at(frame: FrameType, trail: _Trail, called: str | None) -> _Verdict:
    """Follow what a frame is about to get: a `.output`, or the result of the function `called`."""
    if (verdict := _verdicts.get(key := (id(frame.f_code), frame.f_lasti, trail, called))) is not None:
        return verdict
    if source := sources.source_around(frame.f_code, frame.f_globals):
        match start := source.expression_at(frame):
            case ast.Attribute() if called is None:
                return _keep(key, _Search(source, start, trail), frame.f_code)
            # Under another name, something such as `map` may stand between the two frames.
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name == called:
                return _keep(key, _Search(source, start, trail), frame.f_code)
    return _keep(key, None, frame.f_code)


def check_argument(function: object, slot: int | str, given: object, within: tuple[object, ...] = ()) -> None:
    """Refuse what a function would test of an argument. `slot` is its position or its name."""
    if type(function) is FunctionType and type(given) is Reference:
        code = function.__code__
        if (verdict := _verdicts.get(key := (id(code), slot, within))) is None:
            is_continuation = slot == 0 and code.co_name == "<lambda>"  # It gets nothing but references.
            trail, found = _Trail(within, may_be_plain=not is_continuation), find_parameter(function, slot)
            verdict = _keep(key, _Search(*found, trail) if found else None, code)
        if verdict.tests:
            _judge(verdict.tests, given)
    elif type(given) is Template:
        is_list = type(given.model) in (list, tuple)
        is_uniform = is_list and all(type(part) is Reference for part in given.parts)
        for name, part in zip(given.names, given.parts, strict=True):
            if is_list or isinstance(name, str):
                check_argument(function, slot, part, (*within, _EVERY if is_uniform else name))
    elif type(function) is MethodType:
        check_argument(function.__func__, slot + 1 if isinstance(slot, int) else slot, given, within)
    elif type(function) is partial and isinstance(slot, int):
        check_argument(function.func, slot + len(function.args), given, within)


def _keep(key: tuple[object, ...], search: "_Search | None", code: CodeType) -> _Verdict:
    if len(_verdicts) >= _MOST_VERDICTS:
        _verdicts.clear()
    tests = search.run() if search else []
    return _verdicts.setdefault(key, _Verdict(tests, search.returned() if search else [], code))


def _judge(tests: list[_Test], reference: Reference) -> None:
    """Raise for the first test, unless it is meant for plain values and the declared type settles it."""
    for site, trail, value in tests if references.refuses_tests.get() else ():
        if not trail.may_be_plain or value is UNKNOWN or may_be(reference, trail.steps, value):
            raise references.refusal_of_test(site, value)


def _record_holding(kind: object, given: dict[int | str, _Trail]) -> _Trail | None:
    """Return where a call puts its first argument that has a trail, if it only stores its arguments."""
    fields: list[str] = []
    if isinstance(kind, type) and is_dataclass(kind) and not hasattr(kind, "__post_init__"):
        fields = list(getattr(kind, "__match_args__", ()))
    elif kind is not dict and kind is not SimpleNamespace:
        return None
    for slot, trail in given.items():
        if isinstance(slot, str) and slot != "**":
            return trail.inside(slot)
        if isinstance(slot, int) and slot < len(fields):
            return trail.inside(fields[slot])
    return None


class _Search:
    """Collects the tests of what enters at `start`, a `.output` or a parameter. `callers` led to it."""

    def __init__(self, source: Source, start: ast.AST, trail: _Trail, *callers: object) -> None:
        self._source, self._start, self._trail, self._callers = source, start, trail, callers
        self._names: dict[str, _Trail | None] = {}  # None for a local that holds something else.
        self._is_guarded = False  # Whether such a local decides if this code is reached.
        self._tests: list[_Test] = []
        self._functions: list[ast.AST] = []  # Those that are being read, outermost first.
        self._home: ast.AST | None = None  # The one that holds the start.
        self._returns: list[tuple[ast.AST, _Trail | None]] = []

    def run(self) -> list[_Test]:
        if self._start not in self._callers:
            with suppress(RecursionError):  # An expression of hundreds of links. What was found still holds.
                self._read(self._source.tree)
        return self._tests

    def returned(self) -> list[_Trail]:
        """Return how the start's function may return it. A caller may be testing for its other results."""
        results = [trail for function, trail in self._returns if function is self._home]
        is_mixed = None in results or not self._always_returns()
        trails = dict.fromkeys(each for each in results if each and each is not _EMPTY_LIST)
        return [each._replace(may_be_plain=each.may_be_plain or is_mixed) for each in trails]

    def _always_returns(self) -> bool:
        return isinstance(self._home, ast.FunctionDef) and isinstance(self._home.body[-1], ast.Return)

    def _read(self, node: ast.AST) -> _Trail | None:
        """Note what some syntax binds and tests, and return the trail of its value."""
        match node:
            case _ if node is self._start:
                self._home = self._functions[-1] if self._functions else None
                return self._trail
            case ast.Return(value):
                self._returns.append((self._functions[-1], self._read(value) if value else None))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                return self._read_fields(
                    zip(map(self._source.value_of, filter(None, keys)), values, strict=True)
                )
            case ast.Name(ctx=ast.Load()):
                trail = None if node.id in self._source.irregular_names else self._names.get(node.id)
                return None if trail and trail.may_be_plain and self._is_guarded else trail
            case ast.Name():
                self._names[node.id] = None
            case ast.Attribute() | ast.Subscript():
                return self._read_part(node)
            case ast.Call():
                return self._read_call(node)
            case ast.List(parts) | ast.Tuple(parts) if ast.Starred not in map(type, parts):
                held = [trail.inside(i) for i, part in enumerate(parts) if (trail := self._read(part))]
                return held[0] if held else None
            case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value) if value:
                trail = _EMPTY_LIST if isinstance(value, ast.List) and not value.elts else self._read(value)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, trail)
                return trail
            case ast.Compare():
                self._read_comparison(node)
            case ast.If() | ast.While():
                self._read_arms(node.test, node.body, node.orelse)
            case ast.IfExp():
                self._read_arms(node.test, [node.body], [node.orelse])
            case ast.BoolOp(values=[first, *rest]):
                self._read_arms(first, [ast.BoolOp(node.op, rest)] if rest else [], [])
            case ast.For():
                looped = self._read(node.iter)
                self._forget(identifiers_in(node, context=ast.Store))  # An earlier round may change them.
                self._assign(node.target, looped and looped.member())
                self._read_arms(None, node.body, node.orelse)
            case ast.Try():
                self._read_arms(None, node.body + node.orelse, *(handler.body for handler in node.handlers))
                self._read_arms(None, node.finalbody)
            case ast.Match():
                subject = self._read(node.subject)
                for case in node.cases:
                    self._read_pattern(case.pattern, subject)
                self._read_arms(node.subject, *([*ast.iter_child_nodes(case)] for case in node.cases), [])
            case ast.Lambda() | ast.FunctionDef() | ast.AsyncFunctionDef():
                self._read_function(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._read_comprehension(node)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._read(child)
        return None

    def _read_part(self, node: ast.Attribute | ast.Subscript) -> _Trail | None:
        whole = self._read(node.value)
        if whole and whole.within and not isinstance(node.ctx, ast.Load):  # A member is replaced or deleted.
            self._forget(identifiers_in(node.value))
        if isinstance(node, ast.Attribute):
            return whole and whole.part(node.attr)
        self._read(node.slice)
        key = node.slice.value if isinstance(node.slice, ast.Constant) else UNKNOWN
        return whole.part(key) if whole and not isinstance(node.slice, ast.Slice) else None

    def _read_fields(self, fields: Iterable[tuple[object, ast.expr]]) -> _Trail | None:
        held = [
            trail.inside(key) for key, value in fields if (trail := self._read(value)) and type(key) is str
        ]
        return held[0] if held else None

    def _read_call(self, call: ast.Call) -> _Trail | None:
        self._read(call.func)
        slots: dict[int | str, ast.expr] = dict(enumerate(call.args))
        slots.update((keyword.arg or "**", keyword.value) for keyword in call.keywords)
        given = {slot: trail for slot, argument in slots.items() if (trail := self._read(argument))}
        if (
            given
            and ast.Starred not in map(type, call.args)
            and (made := _record_holding(self._source.value_of(call.func), given))
        ):
            return made
        match call.func:
            case ast.Attribute(ast.Name(name), "values" | "items" as view) if (
                held := self._names.get(name)
            ) and held.within[:1] == (_EVERY_VALUE,):
                value = held._replace(within=held.within[1:])
                return (value.inside(1) if view == "items" else value).inside(_EVERY)
            case ast.Attribute(ast.Name(name), method) if (held := self._names.get(name)) and held.within:
                added = given[0].inside(_EVERY)._replace(may_be_plain=True) if 0 in given else None
                self._names[name] = added if method == "append" and held is _EMPTY_LIST else None
        for slot, trail in given.items() if ast.Starred not in map(type, call.args) else ():
            function = self._source.value_of(call.func)
            if function is type and not trail.within:
                return trail._replace(is_class=True)
            if (function is enumerate or function is zip) and (member := trail.member()):
                return member.inside(slot if function is zip else 1).inside(_EVERY)
            if (function is isinstance or function is issubclass) and slot == 0:
                # `typing.Sequence` and its like ask `type(x)`, and so get past the reference's own trap.
                named = map(self._source.value_of, ast.walk(call.args[-1]))
                if trail.is_class or any(type(each).__module__ == "typing" for each in named):
                    self._note(call, trail._replace(is_class=True), self._source.value_of(call.args[-1]))
            elif found := find_parameter(function, slot, self._source):
                passed = trail._replace(may_be_plain=True)
                self._tests += _Search(*found, passed, *self._callers, self._start).run()
        return None

    def _read_comparison(self, node: ast.Compare) -> None:
        trails = {operand: self._read(operand) for operand in (node.left, *node.comparators)}
        for operator, pair in zip(node.ops, pairwise(trails), strict=True):
            for one, other in permutations(pair):
                trail, value = trails[one], self._source.value_of(other) if trails[one] else UNKNOWN
                # Two names may well hold the same reference, and no result is someone's `object()`.
                matters = one is self._start if value is UNKNOWN else isinstance(value, Enum | bool | None)
                if trail and (trail.is_class or (matters and isinstance(operator, ast.Is | ast.IsNot))):
                    self._note(node, trail, value)

    def _read_pattern(self, pattern: ast.AST, trail: _Trail | None) -> None:
        match pattern:
            case ast.MatchOr() | ast.MatchAs():
                for inner in ast.iter_child_nodes(pattern):
                    self._read_pattern(inner, trail)
            case ast.MatchSequence(parts) if trail and trail.within and ast.MatchStar not in map(type, parts):
                for index, part in enumerate(parts):
                    self._read_pattern(part, trail.part(index))
            case ast.MatchSingleton() | ast.MatchSequence() | ast.MatchMapping() if trail:
                self._note(pattern, trail, getattr(pattern, "value", UNKNOWN))

    def _read_arms(self, condition: ast.expr | None, *arms: Sequence[ast.AST]) -> None:
        """Read paths of which one is taken, and go on with the names on which they agree."""
        was_guarded = self._is_guarded
        if condition:
            self._read_condition(condition)
        before, ends, handled = self._names, [], set()
        for arm in arms:
            self._names = dict(before)
            for node in arm:
                self._read(node)
            if not (arm and isinstance(arm[-1], ast.Return | ast.Raise)):
                ends.append(self._names)
            elif self._is_guarded:  # As in `if planned: return done(user)`: what follows is for plain values.
                handled |= identifiers_in(*arm)
        self._names, self._is_guarded = {}, was_guarded
        for name in set().union(*ends):
            trails = {end[name] for end in ends if name in end}
            trail, *others = trails - {_EMPTY_LIST} or trails
            is_handled = trail and trail.may_be_plain and name in handled
            self._names[name] = None if others or is_handled else trail

    def _read_condition(self, condition: ast.expr) -> None:
        self._read(condition)
        self._is_guarded |= any(self._names.get(name, UNKNOWN) is None for name in identifiers_in(condition))

    def _read_function(self, function: sources.Definition) -> None:
        outer, self._names = self._names, dict(self._names)
        # It may be called only once the code below it has run.
        self._forget(identifiers_in(self._source.tree, context=ast.Store, after_line=function.lineno))
        for parameter in ast.iter_child_nodes(function.args):
            if isinstance(parameter, ast.arg):
                self._names[parameter.arg] = self._read(parameter)
        self._functions.append(function)
        for node in function.body if isinstance(function.body, list) else [function.body]:
            self._read(node)
        self._functions.pop()
        self._names = outer

    def _read_comprehension(self, node: _Comprehension) -> _Trail | None:
        outer, self._names = (self._names, self._is_guarded), dict(self._names)
        for generator in node.generators:
            looped = self._read(generator.iter)
            self._assign(generator.target, looped and looped.member())
            for condition in generator.ifs:
                self._read_condition(condition)
        if isinstance(node, ast.DictComp):
            self._read(node.key)
        member = self._read(node.value if isinstance(node, ast.DictComp) else node.elt)
        self._names, self._is_guarded = outer
        return member and member.inside(_EVERY_VALUE if isinstance(node, ast.DictComp) else _EVERY)

    def _assign(self, target: ast.expr, trail: _Trail | None) -> None:
        match target:
            case ast.Name(name):
                was_plain = self._names.get(name, UNKNOWN) is None and trail is not _EMPTY_LIST
                self._names[name] = trail._replace(may_be_plain=True) if trail and was_plain else trail
            case ast.Subscript(ast.Name(name), ast.Constant(str(key))) | ast.Attribute(
                ast.Name(name), key
            ) if trail:
                self._names[name] = trail.inside(key)._replace(may_be_plain=True)
            case ast.Tuple(parts) | ast.List(parts) if trail and ast.Starred not in map(type, parts):
                for index, part in enumerate(parts):
                    self._assign(part, trail.part(index))
            case _:
                self._read(target)

    def _forget(self, names: set[str]) -> None:
        self._names.update(dict.fromkeys(names & self._names.keys()))

    def _note(self, test: ast.expr | ast.pattern, trail: _Trail, value: object) -> None:
        if not trail.within and (not trail.is_class or references.depends_on_value(value)):
            site = Site(self._source.file, test.lineno)
            self._tests.append((site, trail, UNKNOWN if trail.is_class else value))
