"""What tools change in the objects that an agent hands them, recorded so that a replay changes it too.

A replay does not run a finished tool, so `ctx.deps.cart.append(item)` would otherwise be lost. Changes are
seen within lists, sets and dicts, and in the public attributes of records and of the author's own classes.
A library's object, such as a client, belongs to the outside world and is left alone.

Steps that overlap form a batch. A change gives a path, its value now, and a fingerprint of its value before
the batch. A replay makes it only if that was the same again. So an object that outlives the action, such as
a cache that runs share, is not set back.
"""

import dataclasses
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, TypeAlias
from zlib import crc32

import msgspec
from pydantic import BaseModel

from flowkit import Codec
from flowkit.errors import InvalidValue
from flowkit.extending import ValueCodec

_Path: TypeAlias = tuple[Any, ...]

_SELF_DESCRIBING: ValueCodec[Any] = ValueCodec(
    Annotated[Any, Codec(encode=lambda value: value, decode=lambda value: value)]
)
_CONTAINERS = (dict, list, deque, set)
_SCALARS = (int, str, float, bool, type(None))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ABSENT = object()


def to_data(value: object, what: str = "a value") -> Any:
    """Return JSON data that names the classes within a value, or raise `InvalidValue`."""
    return msgspec.json.decode(_SELF_DESCRIBING.round_trip(value, what)[0])


def from_data(data: object) -> Any:
    return _SELF_DESCRIBING.recall(msgspec.json.encode(data), "a recorded value")


def describe(value: object, depth: int = 3) -> object:
    """Return the names and whole numbers near the surface of a value, which mostly tell it from others."""
    members = _members(value) if depth else None
    if members and not isinstance(value, set):
        return [describe(each, depth - 1) for each in members.values()]
    return value if isinstance(value, str | int) else None


class _Snapshot(NamedTuple):
    value: Any
    members: "dict[Any, _Snapshot] | None" = None

    def at(self, path: _Path) -> object:
        found: _Snapshot | None = self
        for name in path:
            found = (found.members or {}).get(name) if found else None
        return found.value if found else _ABSENT


class SharedState:
    """Follows the objects of one run of an agent. Each step is between a `begin_step` and an `end_step`."""

    def __init__(self) -> None:
        self._before = self._latest = _Snapshot({})
        self._changed: dict[_Path, None] = {}
        self._steps = 0

    def begin_step(self, objects: dict[str, object]) -> None:
        """Take a snapshot if no step is running. Changes before it are plain code's, which is replayed."""
        if not self._steps:
            self._before = self._latest = _snapshot(objects, ())
            self._changed = {}
        self._steps += 1

    def end_step(self) -> None:
        self._steps -= 1

    def changes(self) -> list[Any]:
        """Return all that the batch has changed so far, as JSON data, or raise `InvalidValue`."""
        earlier, self._latest = self._latest, _snapshot(self._latest.value, ())
        self._changed |= dict.fromkeys(_changed_paths(earlier, self._latest, ()))
        # An owner comes before its members, and a list's items come in order.
        paths = sorted(self._changed, key=lambda path: (len(path), path[-1] if type(path[-1]) is int else 0))
        return [change for path in paths if (change := self._change_at(path))]

    def apply(self, changes: list[Any]) -> None:
        for stored_path, before, *now in changes:
            path, owner = tuple(from_data(stored_path)), self._before.value
            for name in path[:-1]:
                owner = (_members(owner) or {}).get(name)
            if _members(owner) is not None and _fingerprint(self._before.at(path)) == before:
                _assign(owner, path[-1], from_data(now[0]) if now else _ABSENT)

    def _change_at(self, path: _Path) -> list[object] | None:
        value, place = self._latest.at(path), ".".join(map(str, path))
        try:
            now = [] if value is _ABSENT else [to_data(value, place)]
            return [to_data(list(path), place), _fingerprint(self._before.at(path)), *now]
        except InvalidValue as error:
            if _members(value) is None and not isinstance(self._latest.at(path[:-1]), list | deque):
                return None  # It is a library's, as a connection that is made on first use is.
            raise InvalidValue(
                f"a tool has changed {place}, and a replay could not change it again: make it plain data or "
                f"a dataclass, or begin the attribute's name with _ if it may be lost ({error})"
            ) from None


def _snapshot(value: object, within: tuple[object, ...]) -> _Snapshot:
    members = _members(value)
    if members is None or any(value is outer for outer in within):
        return _Snapshot(value)
    return _Snapshot(value, {name: _snapshot(each, (*within, value)) for name, each in members.items()})


def _members(value: Any) -> dict[Any, Any] | None:
    if type(value) in _SCALARS:
        return None
    if isinstance(value, _CONTAINERS):
        if isinstance(value, set):
            return dict.fromkeys(value, True)
        return dict(value if isinstance(value, dict) else enumerate(value))
    if isinstance(value, msgspec.Struct):
        attributes = msgspec.structs.asdict(value)
    elif isinstance(value, BaseModel):
        attributes = dict(value)
    elif dataclasses.is_dataclass(type(value)):
        attributes = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif type(value) is SimpleNamespace or (_is_user_class(value.__class__) and hasattr(value, "__dict__")):
        attributes = vars(value).copy()
    else:
        return None
    return {name: each for name, each in attributes.items() if not name.startswith("_")}


@lru_cache(maxsize=1024)
def _is_user_class(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in ("flowkit", "journal", "square"):  # Even from a clone.
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not file.startswith(_LIBRARIES))


def _changed_paths(before: _Snapshot, after: _Snapshot, path: _Path) -> Iterator[_Path]:
    old, new = before.members or {}, after.members or {}
    yield from ((*path, name) for name in old if name not in new)
    for name, now in new.items():
        if name not in old or old[name].value is not now.value:
            yield (*path, name)
        elif now.members is not None:
            yield from _changed_paths(old[name], now, (*path, name))


def _fingerprint(value: object) -> int | None:
    """Return a checksum of a value. A container gives 0, since it may have changed since the snapshot."""
    if value is _ABSENT:
        return None
    with suppress(InvalidValue):
        if _members(value) is None:
            return crc32(msgspec.json.encode(to_data(value)))
    return 0


def _assign(owner: Any, name: Any, value: object) -> None:
    if isinstance(owner, set):
        (owner.discard if value is _ABSENT else owner.add)(name)
    elif isinstance(owner, list | deque):
        while value is _ABSENT and len(owner) > name:
            owner.pop()
        if value is not _ABSENT:
            owner.append(value) if name >= len(owner) else owner.__setitem__(name, value)
    elif isinstance(owner, dict):
        owner.pop(name, None) if value is _ABSENT else owner.__setitem__(name, value)
    elif value is not _ABSENT:
        setattr(owner, name, value)
    elif hasattr(owner, name):
        delattr(owner, name)
