"""Finding mentions as people write them, for the command, MCP, the console and flows.

`mentions` has the library's stricter grammar, which is the original system's. Here an `@` is a mention
wherever it is not code, a URL, a path or an address. Every step takes time linear in the body's length.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from projections.square.model import name_key
from square.rules import markdown
from square.rules.names import end_of_name

AT_SIGNS = "@\N{FULLWIDTH COMMERCIAL AT}\N{SMALL COMMERCIAL AT}"

_CANDIDATE = re.compile(rf"[{AT_SIGNS}](?![{AT_SIGNS}\s])")
_INVISIBLE = "\xad\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
_INVISIBLE_GAP = re.compile(f"[{_INVISIBLE}](?=@)")
_PLAIN = str.maketrans("\uff0f\uff3f\uff0d\u2010\u2011", "/_---", _INVISIBLE)
_LINK = re.compile(
    r"""(?: :// | mailto:
          | (?<=[a-z0-9]) (?: \.[a-z]{2,}+ | \.[a-z]{2,}+:\d++ | (?<=[a-z]):\d++ | \.\d++:\d++ ) /  # A host.
          | [?&] [\w.%-]++ =                                                                    # A query.
          | (?<![^\s("']) (?: ~/ | \.\.?/ | /[\w.-]++/ )                                        # A path.
        )
        (?: (?![<>"()\[\]|])[!-~] | \([\w@,.%-]*+\) | \[\w*+\] | (?u:\w)(?!@) )*+""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LOCAL_PART = re.compile(r"(?<=[^\W_])|(?<=[^\W_][_+.-])|(?<=[\u0300-\u036f])")
_DOMAIN = re.compile(r"[A-Za-z0-9\xc0-\u024f\uff41-\uff5a-]++[.\uff0e][A-Za-z0-9\uff41-\uff5a]")
_ASCII_IN_UNSPACED_TEXT = re.compile(r"(?<=[\u0e00-\u109f\u3040-\u9fff])[A-Za-z0-9]++")
_OPENERS = re.compile(r"""[*"'(\[{<\u201c\u2018\u300c\u300e\u3010\uff08]{0,3}""")
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_MOST_DECOMPOSED = 4
"""The most code points, a letter and its marks, that one character of a name may be typed as."""


class FoundMentions(NamedTuple):
    """The mentions in a body. `names` has those that fit a name."""

    names: list[str]
    unknown: list[str]
    """The tokens that fit no name."""
    unclear: list[str]
    """The names that stand only where a broken fence leaves it open whether they are code."""


def scan(body: str, names: Sequence[str]) -> FoundMentions:
    """Return which of these names a body mentions, each once and in order, and what else looks like one."""
    known = _Names(names)
    parts = markdown.split(_INVISIBLE_GAP.sub(" ", body).translate(_PLAIN).replace("\\_", "_"))
    found: dict[str, None] = {}
    unknown: dict[str, str] = {}
    for token, must_fit in dict.fromkeys(each for text in parts.prose for each in _tokens(text)):
        if name := known.at_start_of(token):
            found[name] = None
        elif must_fit:
            unknown.setdefault(name_key(token), token)
    unclear = dict.fromkeys(known.at_start_of(token) for token, _ in _tokens(parts.unclear))
    return FoundMentions(
        list(found), list(unknown.values()), [one for one in unclear if one and one not in found]
    )


def _tokens(text: str) -> Iterator[tuple[str, bool]]:
    """Yield what follows each `@` that may be a mention, and whether it is a mistake if it is no name."""
    if not _CANDIDATE.search(text):
        return
    text = _LINK.sub(" ", text)
    word_ends = {word.end() for word in _ASCII_IN_UNSPACED_TEXT.finditer(text)}
    for sign in _CANDIDATE.finditer(text):
        at, before = sign.start(), text[sign.start() - 1 : sign.start()]
        if _LOCAL_PART.match(text, at) and _DOMAIN.match(text, at + 1):
            continue
        if sign[0] == "@" and before.isascii() and before.isalnum() and at not in word_ends:
            continue  # Such as root@host or left-pad@latest, but not @kim@aoi.
        openers = _OPENERS.match(text, at + 1)
        start = openers.end() if openers else at + 1
        end = end_of_name(text, start)
        word_ends.add(end)
        if token := text[start:end]:
            is_package = before == "/" and "/" in token
            yield token, start == at + 1 and before != "@" and not is_package


class _Names:
    """Names, looked up whatever their case, their width or the way their accents are encoded."""

    def __init__(self, names: Sequence[str]) -> None:
        self._alike: dict[str, list[str]] = {}
        for name in names:
            self._alike.setdefault(_fold(name), []).append(name)
        self._lengths = set(map(len, self._alike))
        self._enough = _MOST_DECOMPOSED * (max(self._lengths, default=0) + 2)

    def at_start_of(self, token: str) -> str | None:
        """Return the longest name that a token begins with, if that is not just part of a longer word."""
        token = token[: self._enough]  # Normalising a long run of marks takes quadratic time.
        folded = _fold(token)
        for length in filter(self._lengths.__contains__, range(len(folded), 0, -1)):
            if (alike := self._alike.get(folded[:length])) and _may_follow_a_name(folded[length:]):
                exact = [name for name in alike if name_key(token).startswith(name_key(name))]
                return alike[0] if len(alike) == 1 else next(iter(exact), None)
        return None


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _may_follow_a_name(rest: str) -> bool:
    """Return whether a name may end before this: emphasis, a dash, an emoji or an unspaced script."""
    if rest.lstrip("_").startswith("--") or not (rest := rest.lstrip("_").removeprefix("-")):
        return True
    if rest[0].isascii() or unicodedata.category(rest[0]) in ("Mn", "Mc", "Me", "Cf", "Sk"):
        return False  # The word, the last letter or the emoji goes on.
    import regex  # Slow to load, and ASCII never needs it.

    scripts = "".join(rf"\p{{Script_Extensions={script}}}" for script in _UNSPACED_SCRIPTS)
    return not rest[0].isalnum() or bool(regex.match(f"[{scripts}]", rest))
