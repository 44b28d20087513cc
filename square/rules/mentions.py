"""Finding the `@` mentions in a body by the library's grammar, in time linear in the body's length."""

import re
from collections.abc import Collection, Iterator, Sequence

from projections.square.model import name_key
from square.rules.markdown import closing_runs
from square.rules.names import end_of_name

_AT_SIGN = re.compile(r"(?<![A-Za-z0-9_/@-])@")
_CONTINUES_A_NAME = re.compile(r"[A-Za-z0-9_/-]")


def scan(body: str, standing: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the standing names that a body mentions, and the `@` tokens that fit nobody.

    A token need only begin with a name, since many scripts put no space after one.
    """
    # Lengths are those of the spellings, since lower case may be longer: İ becomes two characters.
    names = {(len(name), name_key(name)): name for name in standing}
    lengths = {length for length, _ in names}
    matched: dict[str, None] = {}
    unmatched = []
    for token in _tokens(body).values():
        for length in filter(lengths.__contains__, range(len(token), 0, -1)):
            name = names.get((length, name_key(token[:length])))
            if name is not None and not _CONTINUES_A_NAME.match(token, length):
                matched[name] = None
                break
        else:
            unmatched.append(token)
    return list(matched), unmatched


def likely_name(typed: str, names: Collection[str]) -> str | None:
    """Return the name that someone probably meant."""
    from difflib import get_close_matches  # Only a refusal needs it.

    by_key = {name_key(name): name for name in names}
    return next((by_key[key] for key in get_close_matches(name_key(typed[:300]), by_key, n=1)), None)


def _tokens(body: str) -> dict[str, str]:
    """Return the first spelling of each `@` token outside code, by its key."""
    tokens: dict[str, str] = {}
    for start, end in _prose(body):
        for sign in _AT_SIGN.finditer(body, start, end):
            if token := body[sign.end() : end_of_name(body, sign.end())]:
                tokens.setdefault(name_key(token), token)
    return tokens


def _prose(body: str) -> Iterator[tuple[int, int]]:
    """Yield the stretches outside code. A run of backticks closes at the next run of its length."""
    runs = [run.span() for run in re.finditer("`+", body)]
    closers = closing_runs(runs)
    at = number = 0
    while number < len(runs):
        if number in closers:
            yield at, runs[number][0]
            number = closers[number]
            at = runs[number][1]
        number += 1
    yield at, len(body)
