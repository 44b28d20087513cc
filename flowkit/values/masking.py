"""Keeping revealed secrets, and passwords in URLs, out of what is recorded and logged.

The secrets are known to the whole process, although nothing else in flowkit is global. A revealed value
is an ordinary string, and goes wherever the program takes it: into a cached client, another thread, a
later run or another engine. That it has been revealed is a fact about the process, so any narrower
record of it would miss some of those. The record only grows, and its callers consult it only about what
they are going to write, never about what they read back.

A diagnostic text is masked. A value cannot be changed, so one that holds a secret is refused. Each
search takes time in proportion to the text, and there is none until a secret has been revealed.
"""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.spellings import base64_spellings, looks_random, private_parts, text_spellings
from journal.core.sizes import MAX_DEPTH

MIN_SECRET_CHARACTERS = 6
"""A shorter value, such as a PIN, occurs by chance within ordinary text and numbers.

So it is masked only where it is a whole word, and a value is refused only if one of its strings is all of it.
"""
_MIN_SHORT_CHARACTERS = 3
"""A value such as `1` or `on` is guessed at once, and is a word of nearly any text."""

_PIECE = 8
"""The length of the pieces by which a part of a secret is recognised anywhere."""
_EDGE = 3
"""The fewest characters of a secret's start or end that are recognised beside an ellipsis."""
_CONCLUSIVE = 16
"""A match of this many characters is no coincidence, even if the secret is made of words."""
_URL_MARGIN = 4096
_LOG_LEVELS = 4
"""How deep a logged value keeps its structure. Below that, a part that shows a secret becomes text."""

_WORD_START = r"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%\w\w))"
"""No letter or digit comes before, unless it ends an escape such as `%20`."""
_ELLIPSIS = re.compile(r"\.\.\.|…")
# No alternative reads past the next `://`, which keeps the search linear. A number before a path is a port.
_URL_PASSWORD = re.compile(
    r"""
    ://[^\s:/?\#"<>\[]*+:(?!\d+[/?\#"',;)\]>]) ([^\s/"]+)@(?!sha256:)
    | ://[^\s:/?\#"<>\[@]*+:(?!\d+[/?\#"',;)\]>]) ((?:(?!://)[^\s@])++)@(?!sha256:)
    | ://[^\s:/?\#"<>\[@]*+:(?!\d*+(?:\.\.\.|…)) ([^\s/"@]+?)(?=\.\.\.|…)
    | [?&;](?i:(?:ssl)?password|passwd|pwd)= ([^\s&;"'<>\\]+)
    """,
    re.VERBOSE,
)


class _Span(NamedTuple):
    start: int
    end: int
    name: str
    """The secret that lies there, or nothing for a password in a URL."""


# Entries are only ever added, and are read by single lookups or from a copy, so threads need no lock.
_revealed: dict[str, str] = {}
_spellings: dict[str, str] = {}
_words: dict[str, str] = {}
"""Passwords within secrets that are also plain words. They are masked, but no value is refused for them."""
_short: dict[str, str] = {}
"""The spellings of secrets that are under `MIN_SECRET_CHARACTERS`."""
_pieces: dict[str, str] = {}
_random_pieces: set[str] = set()
_starts: dict[str, str] = {}
_ends: dict[str, str] = {}


def remember_secret(name: str, value: str) -> str:
    """Look for a value from now on, in all its spellings. Return the one string that stands for it."""
    whole = value.strip()
    if len(whole) < _MIN_SHORT_CHARACTERS:
        return value
    if len(whole) < MIN_SECRET_CHARACTERS:
        as_bytes = b64encode(value.encode(errors="surrogateescape")).decode()
        _short.update(dict.fromkeys({as_bytes, *text_spellings(whole), *text_spellings(value)}, name))
        _revealed.setdefault(value, name)
        return next(known for known in _revealed.copy() if known == value)
    if value in _revealed:
        return value
    parts = {part for part in private_parts(whole) if len(part) >= MIN_SECRET_CHARACTERS}
    for text in {whole, *parts}:
        written, encoded = text_spellings(text), set(base64_spellings(text))
        is_word = text != whole and text.isalpha() and not looks_random(text)
        (_words if is_word else _spellings).update(dict.fromkeys(written | encoded, name))
        if text in parts:
            for spelling in written | (encoded if len(text) >= _CONCLUSIVE else set()):
                for at in range(len(spelling) - _PIECE + 1):
                    piece = spelling[at : at + _PIECE]
                    _pieces[piece] = name
                    if looks_random(piece):
                        _random_pieces.add(piece)
            for spelling in written:
                for length in range(_EDGE, _PIECE):
                    _starts[spelling[:length]] = _ends[spelling[-length:]] = name
    _revealed[value] = name
    return value


def revealed_secrets() -> dict[str, str]:
    """Return the name of each value that is looked for, so that another process can look for it too."""
    return _revealed.copy()


def any_revealed() -> bool:
    """Return whether there is any secret to look for."""
    return bool(_revealed)


def masked(text: str, *, keep: int | None = None, url_passwords: bool = True, short: bool = True) -> str:
    """Return a text with each secret replaced by its name, and each password in a URL by `***`.

    With `keep`, return only what stands for that many of its first characters. A secret that this cuts
    in two is masked all the same.
    """
    if keep is not None and len(text) > keep:
        text = text[: keep + max([_URL_MARGIN, *map(len, _spellings.copy())])]
    spans: list[_Span] = []
    if _revealed:
        spans += _whole_secrets(text, _spellings | _words)
        spans += _parts_of_secrets(text)
        spans += _short_secrets(text) if short else ()
    if url_passwords and "://" in text:
        spans += (_Span(*found.span(found.lastindex or 0), "") for found in _URL_PASSWORD.finditer(text))
    kept: list[str] = []
    done = 0
    for start, end, name in _merged(spans):
        if keep is not None and start >= keep:
            break
        kept += text[done:start], f"<secret {name}>" if name else "***"
        done = end
    return "".join([*kept, text[done:keep]])


def masked_json(data: bytes, *, url_passwords: bool = True) -> bytes:
    """Return JSON with its strings and numbers masked. It is unchanged if nothing was found."""
    if not _revealed and not (url_passwords and b"://" in data):
        return data
    plain = msgspec.json.decode(data)
    safe = _masked_data(plain, url_passwords, levels=MAX_DEPTH)
    return data if safe is plain else msgspec.json.encode(safe)


def masked_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a log line, masked. An object that would show a secret is replaced by text."""
    if _revealed:
        return {masked(key): _masked_data(value, True, levels=_LOG_LEVELS) for key, value in entry.items()}
    return {key: masked(value) if type(value) is str else value for key, value in entry.items()}


def refuse_secret(
    data: bytes | msgspec.Raw | str, what: str, *, recorded: Iterable[msgspec.Raw] = (), short: bool = True
) -> None:
    """Raise if some JSON or text that is about to be recorded holds a secret.

    One that is in the `recorded` values already is let through. Refusing it would hide nothing, and would
    make a run's outcome depend on what the process that resumes it happens to have revealed.
    """
    if not _revealed:
        return
    found = _secrets_in(data if isinstance(data, str) else bytes(data).decode(), short=short)
    if found:
        for value in recorded:
            for known in _secrets_in(bytes(value).decode()):
                found.pop(known, None)
    if found:
        raise _would_record(what, next(iter(found.values())))


def refuse_part_of_secret(text: str, what: str, *, recorded: Iterable[msgspec.Raw] = ()) -> None:
    """Like `refuse_secret`, for text that is still growing: a long enough part counts as the whole."""
    parts = (span for span in _parts_of_secrets(text) if span.end - span.start >= _CONCLUSIVE)
    names = {span.name for span in parts}.union(_secrets_in(text, short=False).values())
    if names:
        names.difference_update(*(_secrets_in(bytes(value).decode()).values() for value in recorded))
    if names:
        raise _would_record(what, min(names))


def refuse_short_secret_itself(strings: Iterable[str], what: str) -> None:
    """Raise if one of some strings is the very object that `reveal` returned, and not merely equal to it."""
    if _short:
        names = {id(value): name for value, name in _revealed.copy().items() if value in _short}
        if name := next(filter(None, map(names.get, map(id, strings))), None):
            raise _would_record(what, name)


def secret_with_piece_in(text: str) -> str | None:
    """Return the name of a secret of which a text holds `_PIECE` characters in a row."""
    pieces = (text[at : at + _PIECE] for at in range(len(text) - _PIECE + 1))
    return next(filter(None, map(_pieces.get, pieces)), None)


def secret_in(text: str) -> str | None:
    """Return the name of a revealed secret that a text holds."""
    return next(iter(_secrets_in(text).values()), None)


def _would_record(what: str, name: str) -> InvalidValue:
    return InvalidValue(f"{what} would record the secret {name}: pass the Secret, and not its value")


def _secrets_in(text: str, *, short: bool = True) -> dict[str, str]:
    """Return the secrets that a text holds, whole or shortened around an ellipsis, each with its name.

    This asks for more than `masked` does, because a wrong refusal costs more than a wrong mask: other keys
    from one provider start as the secret does.
    """
    found = {text[start:end]: name for start, end, name in _whole_secrets(text, _spellings.copy())}
    if "..." in text or "…" in text:
        for before, after in _around_ellipses(text):
            if before.end - before.start + after.end - after.start >= _CONCLUSIVE:
                found[text[before.start : after.end]] = before.name or after.name
    for spelling, name in _short.copy().items() if short else ():
        # A field's name is left alone, and so is a quotation within a string.
        if spelling in text and (
            text == spelling or re.search(rf'(?<!\\)"{re.escape(spelling)}"(?!:)', text)
        ):
            found[spelling] = name
    return found


def _masked_data(value: Any, url_passwords: bool, levels: int) -> Any:
    """Return the value itself if it shows nothing that must be masked, or else a masked copy."""
    kind = type(value)
    if levels and kind in (dict, list, tuple):
        parts = [*value, *value.values()] if kind is dict else value
        safe = [_masked_data(part, url_passwords, levels - 1) for part in parts]
        if all(new is old for new, old in zip(safe, parts, strict=True)):
            return value
        return dict(zip(safe[: len(value)], safe[len(value) :], strict=True)) if kind is dict else kind(safe)
    is_number = isinstance(value, int | float)  # A count or a status equals a PIN only by chance.
    # A renderer may use either of an object's texts, and they can differ: an error's often do.
    for show in (str,) if isinstance(value, str) else (repr, str):
        try:
            text = show(value)
        except Exception:
            continue
        if (safe_text := masked(text, url_passwords=url_passwords, short=not is_number)) != text:
            return safe_text
    return value


def _whole_secrets(text: str, spellings: dict[str, str]) -> Iterator[_Span]:
    for spelling, name in spellings.items():
        start = text.find(spelling)
        while start >= 0:
            end = start + len(spelling)
            if not _is_within_word(text, start, end):
                yield _Span(start, end, name)
            start = text.find(spelling, end)


def _short_secrets(text: str) -> Iterator[_Span]:
    for spelling, name in _short.copy().items():
        if spelling in text:
            for found in re.finditer(rf"{_WORD_START}{re.escape(spelling)}(?![^\W_])", text):
                yield _Span(*found.span(), name)


def _is_within_word(text: str, start: int, end: int) -> bool:
    """Return whether a short word or number is only a part of a longer one, as it can be by chance."""
    if end - start >= _CONCLUSIVE:
        return False
    found, before = text[start:end], text[max(0, start - 3) : start]
    if before[-2:-1] == "\\" or before[:1] == "%":  # It follows an escape, such as `\n` or `%20`.
        before = ""
    neighbours = (before[-1:], text[end : end + 1])
    if found.isdigit():
        return any(map(str.isdigit, neighbours))
    return found.isalpha() and found.islower() and any(map(str.islower, neighbours))


def _parts_of_secrets(text: str) -> Iterator[_Span]:
    """Find what is left of secrets that something has shortened, wrapped or sliced."""
    hits = (
        _Span(at, at + _PIECE, name)
        for at in range(len(text) - _PIECE + 1)
        if (name := _pieces.get(text[at : at + _PIECE]))
    )
    for span in _merged(hits):
        pieces = (text[at : at + _PIECE] for at in range(span.start, span.end - _PIECE + 1))
        if span.end - span.start >= _CONCLUSIVE or not _random_pieces.isdisjoint(pieces):
            yield span
    for before, after in _around_ellipses(text):
        for side in (before, after):
            is_word = text[side.start : side.end].isalpha() and text[side.start : side.end][1:].islower()
            if side.name and ((before.name and after.name) or not is_word):
                yield side


def _around_ellipses(text: str) -> Iterator[tuple[_Span, _Span]]:
    """For each ellipsis, yield the part of a secret on either side. A side that has none is empty."""
    marks = [found.span() for found in _ELLIPSIS.finditer(text)]
    bounds = [(0, 0), *marks, (len(text), len(text))]
    for (_, first), (left, right), (last, _) in zip(bounds, marks, bounds[2:], strict=False):
        start, end, name_before, name_after = left, right, "", ""
        at = left - _PIECE
        while at >= first and (name := _pieces.get(text[at : at + _PIECE])):
            start, name_before, at = at, name, at - 1
        at = right + _PIECE
        while at <= last and (name := _pieces.get(text[at - _PIECE : at])):
            end, name_after, at = at, name, at + 1
        for length in range(_PIECE - 1, _EDGE - 1, -1):
            if not name_before and length <= left and (name := _starts.get(text[left - length : left])):
                start, name_before = left - length, name
            if not name_after and (name := _ends.get(edge := text[right : right + length])):
                end, name_after = right + len(edge), name
        yield _Span(start, left, name_before), _Span(right, end, name_after)


def _merged(spans: Iterable[_Span]) -> list[_Span]:
    """Return spans in order, with those that overlap made one."""
    merged: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if merged and span.start < (last := merged[-1]).end:
            merged[-1] = _Span(last.start, max(last.end, span.end), last.name or span.name)
        else:
            merged.append(span)
    return merged
