"""All that an older file holds, checked as strictly as its own program checks it, and no more.

Only shapes are checked, never meaning. A say before any join, a reply into a gap and a receipt of a
stranger are all kept.
"""

import json
import math
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from projections.square.model import (
    MAX_INDEX,
    Act,
    CatchLease,
    LeaseFilter,
    Receipt,
    Route,
    RouteKind,
    Time,
    as_time,
)
from square.errors import SquareError
from square.rules.names import parse_id

Index: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_INDEX)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_INDEX)]
Name: TypeAlias = Annotated[str, Meta(min_length=1)]
Finite: TypeAlias = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Counts(Struct, frozen=True):
    """How many of each thing a migration or an export copied."""

    activities: int
    receipts: int
    leases: int
    routes: int


class _Strict(Struct, forbid_unknown_fields=True, rename="camel", kw_only=True):
    """A JSON object in which an unknown key is an error."""


class _Act(_Strict, tag_field="kind", tag=lambda name: name[1:].lower(), kw_only=True):
    index: Index
    at: Finite


class _Join(_Act):
    actor: Name


class _Done(_Join):
    body: str | UnsetType = UNSET


class _Say(_Join):
    body: str
    mentions: tuple[str, ...] | UnsetType = UNSET
    reach: Literal["bell"] | UnsetType = UNSET
    reply: Index | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.reply is not UNSET and self.reply >= self.index:
            raise ValueError("a reply must point to an earlier index")


class _Resume(_Act):
    actor: Name | UnsetType = UNSET


class _Hold(_Resume):
    body: str | UnsetType = UNSET


class _Read(_Join):
    through: Index


class _Listen(_Join):
    target: Name


class _Ignore(_Listen):
    pass


class _Route(_Strict):
    kind: RouteKind
    location: str
    participant: str
    session_id: str
    channel: str
    address: dict[str, str]
    updated_at: Finite
    extra: dict[str, Any]
    epoch: Any = UNSET


class _Observation(_Strict):
    state: Literal["seen"]
    at: Finite


class _Filter(_Strict):
    participants: tuple[str, ...] | UnsetType = UNSET
    mention: str | UnsetType = UNSET


class _Lease(_Strict):
    lease_id: Name
    heartbeat_at: Finite
    expires_at: Finite
    filter: _Filter | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.expires_at < self.heartbeat_at:
            raise ValueError("a lease cannot expire before its heartbeat")


class _Runtime(_Strict):
    next_act_index: Index
    observations: dict[Name, dict[str, _Observation]]
    leases: dict[Name, _Lease]


ROUTE_KEYS = frozenset(_Route.__struct_encode_fields__) - {"extra"}


class State(_Strict):
    """The JSON document of a version 1 file, with each route's unknown keys gathered under `extra`."""

    hard_cap: Positive | None
    preamble: tuple[str, ...]
    warmup: tuple[str, ...]
    acts: list[_Join | _Done | _Say | _Hold | _Resume | _Read | _Listen | _Ignore]
    runtime: _Runtime
    throttle_per_minute: Positive | UnsetType = UNSET
    routes: tuple[_Route, ...] = ()

    def __post_init__(self) -> None:
        end = self.runtime.next_act_index
        if any(first >= second for first, second in pairwise([*(act.index for act in self.acts), end])):
            raise ValueError("indexes must rise, and stay below the next one to be assigned")
        try:
            if any(receipt.index >= end for receipt in self.receipts()):
                raise ValueError("a receipt is for an index that has not been assigned")
        except SquareError:
            raise ValueError("a receipt's key is not an activity id") from None

    def activities(self) -> Iterator[Act]:
        """Yield the activities in order."""
        for act in self.acts:
            yield Act(**{"kind": act.__struct_config__.tag, "actor": None, **_given_fields(act)})

    def receipts(self) -> Iterator[Receipt]:
        """Yield the receipts, under their owners' exact spellings."""
        for owner, seen in self.runtime.observations.items():
            for id, observation in seen.items():
                yield Receipt(owner, parse_id(id), as_time(observation.at))

    def leases(self) -> Iterator[tuple[str, CatchLease]]:
        """Yield each lease with its owner."""
        for owner, lease in self.runtime.leases.items():
            only = None if lease.filter is UNSET else LeaseFilter(**_given_fields(lease.filter))
            yield owner, CatchLease(**{**_given_fields(lease), "filter": only})

    def route_list(self) -> list[Route]:
        """Return the routes in order."""
        return [Route(**_given_fields(route)) for route in self.routes]


def parse_json(text: str) -> Any:
    """Read JSON as JavaScript does: lone surrogates are text, and 3.0 is the integer 3."""
    return json.loads(text, parse_int=_number, parse_float=_number, parse_constant=_number)


def _number(text: str) -> Time:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the number {text[:30]} is not finite")
    return as_time(number)


def _given_fields(struct: Struct) -> dict[str, Any]:
    return {
        field: as_time(value) if isinstance(value, float) else value
        for field, value in msgspec.structs.asdict(struct).items()
        if value is not UNSET
    }
