"""The paths and patterns of a file boundary.

A pattern is relative to the workspace. `*` stays within a segment; a `**` segment spans any number
of them, and at least one when it comes last; everything else is literal. Text compares in NFC.
"""

import re
import unicodedata
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import product

from msgspec import Struct

_RULES = (
    (re.compile(r"\A(/|[A-Za-z]:)"), "it must be relative to the workspace"),
    (re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]"), "it holds a control character or invalid text"),
    (
        re.compile(r"(\A|/)\.\.?(/|\Z)"),
        "it holds a . or .. segment; write the path from the workspace's root",
    ),
    (re.compile(r"(\A|/)(/|\Z)"), "it holds an empty segment; for a whole folder, write Tree('name')"),
)


def normal_pattern(text: str) -> str:
    """Return a pattern in the form in which it is compared, or raise ValueError."""
    if not isinstance(text, str):
        raise TypeError(f"a workspace path must be a str, not {text!r}")
    pattern = _composed(text).replace("\\", "/")
    for rule, reason in _RULES:
        if rule.search(pattern):
            raise ValueError(f"{text!r} is not a workspace path: {reason}")
    return pattern


def matches(pattern: str, path: str) -> bool:
    """Say whether a pattern matches a whole path."""
    if "*" not in pattern:
        return pattern == _composed(path)
    segments = _segments(pattern)
    return len(segments) in _positions(segments, path)


class Rule(Struct, frozen=True):
    """The paths that match one of `include` and none of `exclude`."""

    include: tuple[str, ...]
    exclude: tuple[str, ...] = ()

    def excludes_files_of(self, pattern: str) -> bool:
        """Say whether every file that a pattern matches is plainly excluded. It errs towards no."""
        return any(
            excluded == pattern
            or (excluded.endswith("/**") and f"{pattern}/".startswith(excluded[:-2]))
            or ("*" not in pattern and matches(excluded, pattern))
            for excluded in self.exclude
        )


class PathSet(Struct, frozen=True):
    """A set of workspace paths, whether or not they exist."""

    rules: tuple[Rule, ...] = ()

    @classmethod
    def of(cls, patterns: Iterable[str]) -> "PathSet":
        """Return the paths that match any of the patterns."""
        return cls((Rule(tuple(patterns)),))

    def __or__(self, other: "PathSet") -> "PathSet":
        return PathSet(self.rules + other.rules)

    def __contains__(self, path: str) -> bool:
        return any(
            any(matches(pattern, path) for pattern in rule.include)
            and not any(matches(pattern, path) for pattern in rule.exclude)
            for rule in self.rules
        )

    def reaches_into(self, folder: str) -> bool:
        """Say whether a member could lie beneath a folder."""
        for segments in map(_segments, self.patterns()):
            if any(position < len(segments) for position in _positions(segments, folder)):
                return True
        return False

    @property
    def is_everything(self) -> bool:
        return any("**" in rule.include and not rule.exclude for rule in self.rules)

    def may_overlap(self, other: "PathSet") -> bool:
        """Say whether a path could be in both sets. It errs towards yes."""
        return any(_may_overlap(ours, theirs) for ours in self.patterns() for theirs in other.patterns())

    def starred_overlap(self, other: "PathSet") -> str | None:
        """Return one of this set's patterns with a star that could match a file of the other set."""
        for rule, theirs in product(self.rules, other.rules):
            for ours, pattern in product(rule.include, theirs.include):
                is_excluded = rule.excludes_files_of(pattern) or theirs.excludes_files_of(ours)
                if "*" in ours and not is_excluded and _may_overlap(ours, pattern):
                    return ours
        return None

    def spells_out(self, path: str) -> bool:
        """Say whether a pattern starts with this very path, rather than reaching it by a star."""
        return any(f"{pattern}/".startswith(f"{_composed(path)}/") for pattern in self.patterns())

    def patterns(self) -> Iterable[str]:
        return (pattern for rule in self.rules for pattern in rule.include)


EVERYTHING = PathSet.of(["**"])


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _may_overlap(one: str, other: str) -> bool:
    if "*" not in one or "*" not in other:
        return matches(one, other) or matches(other, one)
    ones, others = one.split("/"), other.split("/")
    for direction in (1, -1):
        for ours, theirs in zip(ones[::direction], others[::direction], strict=False):
            if "**" in (ours, theirs):
                break
            if not _names_may_overlap(ours, theirs):
                return False
    return "**" in ones + others or len(ones) == len(others)


def _names_may_overlap(one: str, other: str) -> bool:
    if "*" not in one or "*" not in other:
        return matches(one, other) or matches(other, one)
    starts = sorted((one.partition("*")[0], other.partition("*")[0]), key=len)
    ends = sorted((one.rpartition("*")[2], other.rpartition("*")[2]), key=len)
    return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])


def _segments(pattern: str) -> list[str]:
    segments = pattern.replace("[", "[[]").replace("?", "[?]").split("/")
    return [*segments, "*"] if segments[-1] == "**" else segments


def _positions(segments: list[str], path: str) -> set[int]:
    """Return every place in the pattern at which the path can end. Tracking all avoids backtracking."""

    def skipping(positions: set[int]) -> set[int]:
        for position, segment in enumerate(segments):
            if segment == "**" and position in positions:
                positions.add(position + 1)
        return positions

    positions = skipping({0})
    for name in _composed(path).split("/"):
        live = (at for at in positions if at < len(segments) and fnmatchcase(name, segments[at]))
        positions = skipping({at if segments[at] == "**" else at + 1 for at in live})
    return positions
