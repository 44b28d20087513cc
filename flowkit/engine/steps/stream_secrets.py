"""Keeping a secret out of a stream when it arrives in pieces, as a model's tokens would spell it.

Only a long part of a secret proves that it is one. So the items that may be its start are held back until a
later item decides: they are dropped if that one is refused, and released if the text goes another way.
If they must be released before that is known, a start that is long enough to be of use is masked.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.differences import parts_of
from flowkit.values.masking import (
    MIN_SECRET_CHARACTERS,
    any_revealed,
    refuse_part_of_secret,
    refuse_secret,
    refuse_short_secret_itself,
    revealed_secrets,
    secret_with_piece_in,
)
from flowkit.values.spellings import base64_spellings, private_parts, text_spellings

T = TypeVar("T")

_SHORTEST_START = 3
"""Ordinary text often ends in a secret's first character or two, and must not wait for the next write."""
_TAIL_CHARACTERS = 32
_MOST_FIELDS = 256
_MOST_HELD = 64
"""Items with empty text decide nothing, and must not pile up."""


def refuse_short_secret(value: object, what: str) -> None:
    """Refuse an item with the short secret that `reveal` returned. A token may equal one by chance."""
    if any_revealed():
        refuse_short_secret_itself(_strings_in(value), what)


class _Held(NamedTuple, Generic[T]):
    item: T
    data: msgspec.Raw
    texts: dict[str, str]
    """Its text by field."""


class SecretFilter(Generic[T]):
    """Follows the text that one stream's items spell, apart for each field of their JSON.

    A secret that is in the `recorded` values already is let through, as it is for any other value.
    `with_data` returns an item with other JSON for its value.
    """

    def __init__(
        self,
        what: str,
        recorded: Callable[[], Iterable[msgspec.Raw]],
        with_data: Callable[[T, msgspec.Raw], T],
    ) -> None:
        self._with_data = with_data
        self._what = what
        self._recorded = recorded
        self._tails: dict[str, str] = {}
        self._held: list[_Held[T]] = []

    def add(self, item: T, data: msgspec.Raw) -> list[T]:
        """Take an item and its value's JSON. Return the items that may now be stored, or refuse this one."""
        if not any_revealed():
            return [item]
        refuse_secret(data, self._what, recorded=self._recorded(), short=False)
        texts = dict(_texts(msgspec.json.decode(data), ""))
        try:
            tails = self._extend_tails(texts)
        except InvalidValue:
            self._held.clear()
            raise
        self._held.append(_Held(item, data, texts))
        counts = [self._items_with(field, _length_of_start(tail)) for field, tail in tails.items()]
        return self.release(keep=min(max(counts, default=0), _MOST_HELD))

    def release(self, *, keep: int = 0) -> list[T]:
        """Stop holding items back, except for the last few, and return them."""
        count = len(self._held) - keep
        for field in {field for held in self._held[:count] for field in held.texts}:
            self._mask_start(field, count)
        released, self._held = self._held[:count], self._held[count:]
        return [held.item for held in released]

    def _mask_start(self, field: str, count: int) -> None:
        """If a field ends in the start of a secret, mask what the first `count` held items have of that."""
        tail = self._tails.get(field, "")
        left = _length_of_start(tail)
        if not (name := secret_with_piece_in(tail[len(tail) - left :])):
            return
        places = [at for at, held in enumerate(self._held) if held.texts.get(field)]
        while places and left > 0:
            item, data, texts = self._held[at := places.pop()]
            before, left = texts[field][:-left], left - len(texts[field])
            if at < count:
                text = before if places and left > 0 else f"{before}<secret {name}>"
                data = msgspec.Raw(
                    msgspec.json.encode(_with_text(msgspec.json.decode(data), "", field, text))
                )
                self._held[at] = _Held(self._with_data(item, data), data, texts)

    def _extend_tails(self, texts: dict[str, str]) -> dict[str, str]:
        """Return how each of these fields now ends, or raise if one goes on with a secret."""
        tails: dict[str, str] = {}
        for field, text in texts.items():
            joined = self._tails.get(field, "") + text
            # This search is slow, and only the ends of a text can join with another.
            for end in {joined[: 2 * _TAIL_CHARACTERS], joined[-2 * _TAIL_CHARACTERS :]}:
                refuse_part_of_secret(end, self._what, recorded=self._recorded())
            tails[field] = joined[-_TAIL_CHARACTERS:]
        for field, tail in tails.items():
            self._tails.pop(field, None)  # This keeps them in the order of their last use.
            self._tails[field] = tail
            if len(self._tails) > _MOST_FIELDS:
                del self._tails[next(iter(self._tails))]
        return tails

    def _items_with(self, field: str, characters: int) -> int:
        """Return how many of the held items, from the last, hold so many characters of a field."""
        count = 0
        while characters > 0 and count < len(self._held):
            count += 1
            characters -= len(self._held[-count].texts.get(field, ""))
        return count


def _length_of_start(tail: str) -> int:
    """Return how many of a text's last characters are the start of a secret."""
    spellings = _spellings_by_start(tuple(revealed_secrets()))
    for at in range(len(tail) - _SHORTEST_START + 1):
        if any(each.startswith(tail[at:]) for each in spellings.get(tail[at : at + _SHORTEST_START], ())):
            return len(tail) - at
    return 0


@lru_cache(maxsize=1)
def _spellings_by_start(secrets: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for secret in map(str.strip, secrets):
        if len(secret) < MIN_SECRET_CHARACTERS:
            continue
        for text in {secret, *private_parts(secret)}:
            for spelling in {*text_spellings(text), *base64_spellings(text)}:
                found.setdefault(spelling[:_SHORTEST_START], []).append(spelling)
    return found


def _texts(plain: object, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(plain, str):
        yield field, plain
    elif isinstance(plain, dict):
        for name, part in plain.items():
            yield from _texts(part, f"{field}.{name}")
    elif isinstance(plain, list):
        for index, part in enumerate(plain):
            yield from _texts(part, f"{field}.{index}")


def _with_text(plain: object, field: str, wanted: str, text: str) -> object:
    if isinstance(plain, dict):
        return {name: _with_text(part, f"{field}.{name}", wanted, text) for name, part in plain.items()}
    if isinstance(plain, list):
        return [_with_text(part, f"{field}.{index}", wanted, text) for index, part in enumerate(plain)]
    return text if field == wanted and isinstance(plain, str) else plain


def _strings_in(value: object) -> Iterator[str]:
    pending, seen = [value], set()
    for part in pending:
        if isinstance(part, str):
            yield part
        elif id(part) not in seen:  # A constructor may give a child a reference to its parent.
            seen.add(id(part))
            pending += (parts_of(part) or {}).values()
