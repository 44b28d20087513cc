"""Capability patterns, and the ceilings made of them.

A request is an operation and a resource: `fs:write` on `dist/app.js`. A pattern grants requests:
`fs:write:dist/**`. Each declaration on the way from the engine to a step adds one group of
patterns to the step's ceiling, and a request needs a match in every group, so authority only narrows.

Two questions are asked of a pattern. Whether it *matches* a request is exact, and guards the
services. Whether it *covers* another pattern is judged from their text alone, and errs towards no.

Where the resource is a path, a pattern that does not start with a slash grants nothing outside the
workspace. The one exception is `*`, which grants everything. It is spelled `*:**` in recorded
ceilings and in keys, so the two spellings are one pattern.
"""

import posixpath
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import force_setattr

MAX_RESOURCE_LENGTH = 4096

OPERATIONS = {
    "fs": ("read", "write"),
    "net": ("get", "post", "private"),
    "model": ("call",),
    "memory": ("read", "write"),
    "proc": ("spawn",),
    "jj": (
        "status",
        "diff",
        "snapshot",
        "restore",
        "op-restore",
        "revert",
        "root",
        "workspace-add",
        "workspace-forget",
    ),
}

_EVERYTHING = "*:**"
_WHOLE_DISK = "/**"
_ANCHORED = re.compile(r"[/~]|[A-Za-z]:")
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")


class Pattern(NamedTuple):
    """One grant. `operation` is exact, as in `fs:read`, or else `fs:*` or `*`."""

    operation: str
    resource: str

    @classmethod
    def parse(cls, text: str) -> "Pattern | None":
        """Read a pattern, or return None if the text is not one."""
        namespace, colon, resource = (_EVERYTHING if text == "*" else text).partition(":")
        operation = namespace
        if namespace != "*":
            verb, colon, resource = resource.partition(":")
            if namespace not in OPERATIONS or verb not in (*OPERATIONS[namespace], "*"):
                return None
            operation = f"{namespace}:{verb}"
        return (
            cls(operation, resource) if colon and len(_utf16_units(resource)) <= MAX_RESOURCE_LENGTH else None
        )

    def matches(self, operation: str, resource: str) -> bool:
        """Say whether this pattern grants a request. A whole path is taken to be outside the workspace."""
        readings = _spellings_of(resource) if operation.startswith("fs:") else (resource,)
        if not self._selects(operation) or not readings:
            return False
        if takes_path(operation):
            if self.resource == _WHOLE_DISK:
                return True
            if resource.startswith("/") and self._is_workspace_only():
                return False
        return all(map(self._matches_text, readings))

    def covers(self, inner: "Pattern") -> bool:
        """Say whether this pattern plainly grants all that another does, wherever the workspace is."""
        names_paths = takes_path(inner.operation) or inner.operation in ("*", "jj:*")
        if names_paths and inner.resource.startswith("/") and self._is_workspace_only():
            return False
        return self.may_cover(inner)

    def may_cover(self, inner: "Pattern") -> bool:
        """Like `covers`, but suppose that a path that the other spells from the root is in the workspace."""
        is_path = inner.operation == "*" or inner.operation.startswith("fs:")
        readings = _spellings_of(inner.resource) if is_path else (inner.resource,)
        if not self._selects(inner.operation) or not readings:
            return False
        if takes_path(inner.operation):
            if self.resource == _WHOLE_DISK:
                return True
            if inner.resource.startswith("/*") and self._is_workspace_only():
                return False
        return all(map(self._covers_text, readings))

    def __str__(self) -> str:
        return f"{self.operation}:{self.resource}"

    def _selects(self, operation: str) -> bool:
        return self.operation in ("*", operation, f"{operation.partition(':')[0]}:*")

    def _is_workspace_only(self) -> bool:
        return not self.resource.startswith("/") and str(self) != _EVERYTHING

    def _matches_text(self, resource: str) -> bool:
        # fnmatch never backtracks across a star, so a pattern cannot make matching exponential.
        glob, text = _utf16_units(self.resource).replace("[", "[[]"), _utf16_units(resource)
        return fnmatchcase(text, glob) or (glob.endswith(" *") and fnmatchcase(text, glob[:-2]))

    def _covers_text(self, resource: str) -> bool:
        if self.resource in ("**", resource):
            return True
        return self.resource.endswith("/**") and resource.startswith(self.resource[:-2])


def takes_path(operation: str) -> bool:
    """Say whether an operation's resource is always a path."""
    return operation.startswith(("fs:", "jj:")) and operation not in ("jj:workspace-forget", "jj:*")


def pattern_fault(text: str) -> str | None:
    """Say why a text is no capability pattern, or return None if it is one."""
    if Pattern.parse(text):
        return None
    namespace, _, rest = text.partition(":")
    operation, colon, _ = rest.partition(":")
    if namespace != "*" and namespace not in OPERATIONS:
        reason = f"it must start with *, {', '.join(OPERATIONS)}"
    elif namespace != "*" and operation not in (*OPERATIONS[namespace], "*"):
        reason = f"the operations of {namespace} are *, {', '.join(OPERATIONS[namespace])}"
    elif namespace != "*" and not colon:
        reason = f"it names no resource; {text + ':**'!r} grants them all"
    else:
        reason = f"its resource is longer than {MAX_RESOURCE_LENGTH} characters"
    return f"{text[:80]!r} is not a capability: {reason}"


class Ceiling(Struct, frozen=True):
    """The most that a step may do: a request needs a match in every group.

    With no groups everything is allowed, and with an empty group nothing is. Text that is no pattern
    grants nothing and is dropped; `pattern_fault` says what is wrong with it.
    """

    groups: tuple[tuple[str, ...], ...] = ()

    def __post_init__(self) -> None:
        if self.groups != ():
            groups = {tuple(sorted({str(pattern) for pattern in _parsed(group)})) for group in self.groups}
            force_setattr(self, "groups", tuple(sorted(groups)))

    def narrow(self, patterns: Iterable[str] | None) -> "Ceiling":
        """Return the ceiling beneath a declaration. One that declares None inherits this ceiling."""
        if isinstance(patterns, str):
            raise TypeError(f"capabilities must be a list of patterns: write [{patterns!r}]")
        return self if patterns is None else Ceiling((*self.groups, tuple(patterns)))

    def intersect(self, other: "Ceiling") -> "Ceiling":
        """Return the ceiling that allows what both allow."""
        return Ceiling(self.groups + other.groups) if other.groups else self

    def allows(self, operation: str, resource: str) -> bool:
        """Say whether a request is granted."""
        return self.satisfies(lambda pattern: pattern.matches(operation, resource))

    def satisfies(self, grants: Callable[[Pattern], bool]) -> bool:
        """Say whether every group has a pattern that passes a test."""
        return all(any(map(grants, _parsed(group))) for group in self.groups)

    def covers(self, other: "Ceiling") -> bool:
        """Say whether this ceiling plainly allows all that another does."""
        candidates = other.groups or ((_EVERYTHING,),)
        return all(
            group in candidates or any(_group_covers(group, inner, Pattern.covers) for inner in candidates)
            for group in self.groups
        )

    def outside(self, patterns: Iterable[str]) -> list[str]:
        """Return those of the patterns that this ceiling does not plainly hold.

        This is advice for a plan, which does not know where the workspace is. So a path that is spelled
        from the root is not reported under `**`, although the services refuse it if it lies outside.
        """
        return [
            text
            for text in patterns
            if not Pattern.parse(text)
            or not all(_group_covers(group, [text], Pattern.may_cover) for group in self.groups)
        ]


UNLIMITED = Ceiling()


def _parsed(group: Iterable[str]) -> list[Pattern]:
    return [pattern for text in group if (pattern := Pattern.parse(text))]


def _group_covers(
    outer: Iterable[str], inner: Iterable[str], covers: Callable[[Pattern, Pattern], bool]
) -> bool:
    grants = _parsed(outer)
    return all(any(covers(grant, pattern) for grant in grants) for pattern in _parsed(inner))


def _spellings_of(path: str) -> tuple[str, ...]:
    """Return the texts that must all be granted for a path, or none if its meaning is in doubt."""
    segments = path.split("/")
    if "." not in segments and ".." not in segments and "//" not in path:
        return (path,)
    normal = posixpath.normpath(path)
    climbed = "".join(segments[: max((i for i, name in enumerate(segments) if name == ".."), default=0)])
    if _ANCHORED.match(path) or "\\" in path or normal.partition("/")[0] == ".." or {"*", "?"} & set(climbed):
        return ()
    return path, normal


def _utf16_units(text: str) -> str:
    """Return text with one character for each UTF-16 unit, which is what `?` and the limit count."""
    return _ASTRAL.sub(_surrogate_pair, text)


def _surrogate_pair(found: re.Match[str]) -> str:
    high, low = divmod(ord(found[0]) - 0x10000, 0x400)
    return chr(0xD800 + high) + chr(0xDC00 + low)
