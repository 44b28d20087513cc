"""Lists that plain code passes again and again with a few more items, as it does a conversation.

To store and digest such a list at each call would cost the square of its length, in the first run and in each
replay. So if a list begins with just what the last one held, only the rest is stored, and its digests go on
from where they were. The JSON, the values and the digests are those that the whole list would have given.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeAlias, Union, get_args, get_origin

import msgspec

from flowkit.definition.fingerprints import Note, ValueDescriber
from flowkit.definition.identity import class_name, material_of, new_hash
from flowkit.definition.references import REFERENCE_REPR, Known
from flowkit.errors import InvalidValue
from flowkit.values.encoding import VALUE_LIMIT
from flowkit.values.snapshots import ListSnapshot

FEWEST_ITEMS = 8
ITEMS = msgspec.Raw(b"\0")
"""Stands in some material for the descriptions of a list's items. No JSON has this byte."""

_LISTS_PER_PARAMETER = 4
_NOT_PLAIN = (b'"$exact"', b'"$codec"', REFERENCE_REPR.encode())
_Described: TypeAlias = tuple[object, list[Note]]


def is_plain_list(annotation: object) -> bool:
    """Return whether an annotation takes any list whose items it takes."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kinds = [get_origin(each) or each for each in members if each is not NoneType]
    return len(kinds) == 1 and kinds[0] in (list, Sequence, Any)


class RunningDigest:
    """The hash of a list's pieces so far, for one kind of digest. Only the event loop may use it."""

    def __init__(self) -> None:
        self.texts: list[bytes] = []
        """For each piece of the list, its items' descriptions."""
        self.notes: list[list[Note]] = []
        """For each piece, what was noted in describing it."""
        self.head = b""
        self.hashed = 0
        self.hash = new_hash()


class Growth(NamedTuple):
    """What a `Known` list is made of: the first so many of some pieces."""

    pieces: list[Known]
    number: int
    digests: dict[str, RunningDigest]

    def key(self, *material: object) -> str:
        """Return the digest of material in which `ITEMS` stands for the `material_of` each item."""

        def describe(piece: Known) -> _Described:
            return [material_of(item, class_name) for item in piece.value], []

        return self._digest("key", describe, material)

    def digest_of_records(self, describer: ValueDescriber, declared: Collection[type]) -> str:
        """Return the digest of what `describer.stored` gives, and have the describer note what it would."""

        def describe(piece: Known) -> _Described:
            own = ValueDescriber({})
            return [own.stored(Known(b"", item), declared) for item in piece.value], own.notes

        made = self._digest("records", describe, [["list", [ITEMS]]])
        describer.notes += chain.from_iterable(self.digests["records"].notes[: self.number])
        return made

    def digest_of_json(self) -> str:
        """Return the digest of the list's JSON, with its keys sorted."""

        def describe(piece: Known) -> _Described:
            return msgspec.Raw(msgspec.json.encode(msgspec.json.decode(piece.data), order="sorted")), []

        return self._digest("json", describe, [[ITEMS]])

    def _digest(self, way: str, describe: Callable[[Known], _Described], material: object) -> str:
        made = self.digests.get(way) or self.digests.setdefault(way, RunningDigest())
        for piece in self.pieces[len(made.texts) : self.number]:
            items, notes = describe(piece)
            text = msgspec.json.encode(items)[1:-1]
            made.texts.append(b"," + text if made.texts else text)
            made.notes.append(notes)
        head, _, tail = msgspec.json.encode(material).partition(bytes(ITEMS))
        if head != made.head or made.hashed > self.number:
            made.head, made.hashed, made.hash = head, 0, new_hash(head)
        for text in made.texts[made.hashed : self.number]:
            made.hash.update(text)
        made.hashed, whole = self.number, made.hash.copy()
        whole.update(tail)
        return whole.hexdigest()


class _RecentList(NamedTuple):
    known: Known
    snapshot: ListSnapshot


class GrowingLists:
    """The latest lists that one attempt's code has passed as arguments. Any of its threads may use it."""

    def __init__(self) -> None:
        self._last: dict[object, list[_RecentList]] = {}
        self._lock = threading.RLock()

    def store(self, parameter: object, items: list[Any], store: Callable[[list[Any]], Known]) -> Known | None:
        """Return a list as `store` would, or `None` if it cannot be stored piece by piece."""
        with self._lock:
            recent, items = self._last.setdefault(parameter, []), items.copy()
            last = next((each for each in recent if each.snapshot.is_prefix_of(items)), None)
            snapshot = last.snapshot if last else ListSnapshot()
            if last and snapshot.count == len(items):
                return last.known
            try:
                piece = store(rest := items[snapshot.count :])
            except InvalidValue:
                return None
            is_plain = type(piece.value) is list and not any(mark in piece.data for mark in _NOT_PLAIN)
            size = len(piece.data) + (len(last.known.data) if last else 0)
            if not (is_plain and size <= VALUE_LIMIT.most and snapshot.add(rest)):
                return None if last else piece
            others = [each for each in recent if each is not last]
            recent[:] = [_RecentList(_joined(last, piece), snapshot), *others[: _LISTS_PER_PARAMETER - 1]]
            return recent[0].known


def _joined(last: _RecentList | None, piece: Known) -> Known:
    if last is None:
        return Known(piece.data, piece.value, growth=Growth([piece], 1, {}))
    pieces, number, digests = last.known.growth
    pieces.append(piece)
    data = b",".join((memoryview(last.known.data)[:-1], memoryview(piece.data)[1:]))
    return Known(data, last.known.value + piece.value, growth=Growth(pieces, number + 1, digests))
