"""Searching bodies with a pattern that someone typed, which must not be able to hang the search.

Matching has an allowance of time, and each activity adds to it in proportion to its length. So an
ordinary pattern may read any history to its end, and one that backtracks runs out within seconds.
"""

import math
import re
import time
from typing import Self

from projections.square.model import Act
from square.errors import invalid, quoted
from square.rules.names import activity_id

MAX_PATTERN_CHARACTERS = 4096
_MAX_UNROLLED = 200_000
_ALLOWANCE_SECONDS = 2.0
_SECONDS_PER_CHARACTER = 2e-6


def _check_size(pattern: str) -> None:
    """Refuse what would fill memory: compiling unrolls repeats, and cannot be stopped."""
    unescaped = re.sub(r"\\.", "_", pattern, flags=re.DOTALL)
    # Verbose mode lets spaces and comments hide a count.
    if re.search(r"\(\?(?:[a-zA-Z01]*x|R|[+-]?[0-9]|&|P[>&])", unescaped):
        raise invalid(f"{quoted(pattern)} uses verbose mode or recursion: write it without")
    # Only repeats of groups can nest, and so multiply. Taking it that all of them do is safe.
    of_groups = re.findall(r"\)(?:\+|\{([0-9]+)[,}])", unescaped)
    of_atoms = re.findall(r"(?<!\))\{([0-9]+)[,}]", unescaped)
    copies = math.prod(int(least or 1) + 1 for least in of_groups)
    if copies * (len(pattern) + sum(map(int, of_atoms))) > _MAX_UNROLLED:
        raise invalid(f"{quoted(pattern)} repeats too much: use * in place of large or nested counts")


class Search:
    """A pattern that ignores case, with the time that its search may still take."""

    @classmethod
    def of(cls, grep: str | None, fixed: str | None) -> Self | None:
        """Return the search for a regular expression or for a plain text, if either is given."""
        if grep and fixed:
            raise invalid("grep and fixed are two ways to search: give one of them")
        return cls(grep or fixed or "", literal=not grep) if grep or fixed else None

    def __init__(self, pattern: str, *, literal: bool) -> None:
        import regex  # Unlike `re`, it can be stopped.

        if len(pattern) > MAX_PATTERN_CHARACTERS:
            raise invalid(f"a search has up to {MAX_PATTERN_CHARACTERS} characters: shorten it")
        if not literal:
            _check_size(pattern)
        try:
            self._pattern = regex.compile(regex.escape(pattern) if literal else pattern, regex.IGNORECASE)
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise invalid(
                f"{quoted(pattern)} is not a regular expression ({error}): mend it, or search for fixed text"
            ) from None
        self._allowance = _ALLOWANCE_SECONDS

    def matches(self, act: Act) -> bool:
        """Return whether the pattern occurs in an activity's id, actor or body."""
        texts = (activity_id(act.index), act.actor or "", act.body or "")
        return any(self.find(text) is not None for text in texts)

    def find(self, text: str) -> int | None:
        """Return where the pattern first occurs in a text."""
        allowed = min(self._allowance, _ALLOWANCE_SECONDS) + (len(text) + 50) * _SECONDS_PER_CHARACTER
        started = time.thread_time()
        try:
            found = self._pattern.search(text, timeout=max(allowed, 1e-6))
        except (TimeoutError, MemoryError):
            raise invalid(
                f"the search for {quoted(self._pattern.pattern)} was stopped, as it takes too long: "
                "avoid nested repeats, or search for fixed text",
                reason="search_timeout",
            ) from None
        self._allowance = allowed - (time.thread_time() - started)
        return None if found is None else found.start()
