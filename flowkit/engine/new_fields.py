"""Keeping a recorded value the same from one replay to the next, after its type has gained a field.

Reading fills in a new field with its default. A factory such as `uuid4` would give each replay another, so
the value is recorded once more, as the first of them saw it.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from flowkit.definition.contract import Contract
from flowkit.definition.defaults import VARIES, defaults_of, records_within
from flowkit.definition.fingerprints import Note, ValueDescriber, filled_note
from flowkit.definition.identity import digest
from flowkit.definition.references import Known
from flowkit.errors import InvalidValue
from flowkit.values.codec import RECORDED_DEPTH, ValueCodec
from flowkit.values.forms import is_typed_dict
from flowkit.values.masking import masked_json
from journal import Unstorable
from projections.flows import History
from projections.flows.events import ValueFilled

T = TypeVar("T")


class RecordedValueReader:
    """Reads a round's recorded values, and records the defaults that their new fields are first given.

    `record` must apply its event to the history.
    """

    def __init__(self, history: History, record: Callable[[ValueFilled], object]) -> None:
        self._history = history
        self._record = record

    def result(self, codec: ValueCodec[T], data: msgspec.Raw, address: str, what: str) -> T:
        """Return the result of the step at an address."""
        if not _may_vary(codec):
            return codec.recall(data, what)
        value, seen = self._read(lambda each: codec.recall(each, what), data, address)
        with suppress(InvalidValue):
            now = Known(codec.encoding.round_trip(value, what, RECORDED_DEPTH)[0], value)
            self._record_if_filled(address, data, seen, now.data, [now])
        return value

    def arguments(self, contract: Contract, data: msgspec.Raw, prefix: str) -> dict[str, Known]:
        """Return the input of the round, or that of the undo whose addresses have a prefix."""
        arguments, seen = self._read(contract.decode, data, prefix)
        # A flow passes a new parameter on as if it had been given, so that must stay as it is too.
        if any(each.is_default or _may_vary(contract.codec_of(name)) for name, each in arguments.items()):
            self._record_if_filled(prefix, data, seen, contract.encode(arguments), arguments.values())
        return arguments

    def _read(self, read: Callable[[msgspec.Raw], T], data: msgspec.Raw, place: str) -> tuple[T, msgspec.Raw]:
        if self._history.filled and (filled := self._history.filled.get((place, digest(data)))):
            with suppress(InvalidValue):  # The code from before the edit may have the run again.
                return read(filled), filled
        return read(data), data

    def _record_if_filled(
        self, place: str, data: msgspec.Raw, seen: msgspec.Raw, now: bytes, values: Collection[Known]
    ) -> None:
        if now == bytes(seen) or not _has_more(msgspec.json.decode(now), msgspec.json.decode(seen)):
            return
        if masked_json(now, url_passwords=False) != now:  # A factory has read a secret.
            return
        describer = _VaryingDescriber()
        for value in values:
            with suppress(RecursionError, Unstorable):
                describer.stored(value)
        self._record(ValueFilled(place, digest(data), msgspec.Raw(now), tuple(describer.varying)))


class _VaryingDescriber(ValueDescriber):
    def __init__(self) -> None:
        super().__init__({})
        self.varying: dict[Note, None] = {}

    def on_record(self, kind: Any, members: Mapping[str, object], optional: Collection[str]) -> None:
        for name, default in defaults_of(kind).items():
            if default is VARIES and name in members:
                self.varying[filled_note(kind, name, members[name])] = None


@lru_cache(maxsize=1024)
def _may_vary(codec: ValueCodec[Any]) -> bool:
    kinds = (kind for kind in records_within(codec.annotation) if not is_typed_dict(kind))
    return any(default is VARIES for kind in kinds for default in defaults_of(kind).values())


def _has_more(now: object, before: object) -> bool:
    """Whether some JSON data has a member, at any depth, that it did not have before."""
    if isinstance(now, dict) and isinstance(before, dict):
        return any(name not in before or _has_more(part, before[name]) for name, part in now.items())
    if isinstance(now, list) and isinstance(before, list):
        return len(now) > len(before) or any(map(_has_more, now, before))
    return isinstance(now, dict | list)  # What is new may have called for the exact form.
