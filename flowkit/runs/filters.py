"""Checking what a caller has asked for in a search for runs.

Only `None` leaves a filter out. An empty one is refused, since it is mostly a variable that was never
set, and would otherwise widen a cancel or an erasure.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypedDict, Unpack

from flowkit.definition.declaration import Declaration
from flowkit.errors import InvalidFilter
from flowkit.runs.labelling import checked_labels
from journal.common.names import name_fault
from journal.common.terminal import one_line, timestamp
from journal.common.times import Moment, milliseconds_at
from projections.flows import Status
from projections.flows.search import Filter

Statuses: TypeAlias = Status | str | Iterable[Status | str]

# Ids are printable, so these two sort before and after whatever can follow in one.
_FIRST_CHARACTER, _PAST_THE_LAST_CHARACTER = " ", "\U0010ffff"


class Filters(TypedDict, total=False):
    """The keywords of `Engine.runs` and `Engine.select`."""

    flow: str | Declaration[..., Any] | None
    status: Statuses | None
    labels: Mapping[str, str] | None
    id: str | None
    id_prefix: str | None
    since: Moment | None
    until: Moment | None


def filter_of(now: int, **given: Unpack[Filters]) -> Filter:
    """Return the filter that some keywords ask for. An age is counted back from `now`."""
    if unknown := given.keys() - Filters.__optional_keys__:
        raise TypeError(f"there is no filter {min(unknown)!r}: use {', '.join(Filters.__annotations__)}")
    flow, status, labels, anything = given.get("flow"), given.get("status"), given.get("labels"), Filter()
    if labels is not None and not checked_labels(labels):
        raise InvalidFilter("labels is empty: name at least one, or leave that filter out")
    wanted = Filter(
        flow=flow.name if isinstance(flow, Declaration) else _name(flow, "a flow's name"),
        statuses=() if status is None else _statuses(status),
        labels=checked_labels(labels or {}),
        ids=_ids(_name(given.get("id"), "an id"), _name(given.get("id_prefix"), "an id prefix")),
        since=_time(given.get("since"), "since", now, anything.since),
        until=_time(given.get("until"), "until", now, anything.until),
    )
    if wanted.since >= wanted.until:
        raise InvalidFilter(
            f"since is {timestamp(wanted.since)}, and until is {timestamp(wanted.until)}: "
            "make until the later one. A date means its first moment"
        )
    return wanted


def _name(name: str | None, what: str) -> str | None:
    if name is not None and (fault := name_fault(name, what)):
        raise InvalidFilter(fault)
    return name


def _statuses(given: Statuses) -> tuple[Status, ...]:
    named: list[object] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    for each in named or [given]:
        if each not in tuple(Status):
            raise InvalidFilter(f"status is one of {', '.join(Status)}, not {one_line(repr(each), 80)}")
    return tuple(status for status in Status if status in named)


def _ids(id: str | None, prefix: str | None) -> tuple[str, str] | None:
    if id and prefix:
        raise InvalidFilter("give an id or an id prefix, and not both")
    if id:
        return id, id + _FIRST_CHARACTER
    return (prefix, prefix + _PAST_THE_LAST_CHARACTER) if prefix else None


def _time(moment: Moment | None, what: str, now: int, default: int) -> int:
    try:
        return default if moment is None else milliseconds_at(moment, now)
    except ValueError as error:
        raise InvalidFilter(f"{what}: {error}") from None
