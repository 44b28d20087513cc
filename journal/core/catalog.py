"""Which projections a journal holds, and whether they are up to date.

A checkpoint per projection would cost a write in every commit. Instead the catalog lists the event
types that each projection handles, and a writer who appends one of them without having that
projection's code marks it as having missed events from there on. Unmarked means current.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import msgspec

from journal.core.events import EventTypes
from journal.core.store import Session
from journal.core.tables import Projector
from journal.errors import BadDefinition, Damaged, TooNew

STALE = 0
"""As `missed_from`: the tables hold events that have been pruned, and must be built again."""

_RAISE_VERSION = "UPDATE journal_head SET catalog = catalog + 1"


class Definition(msgspec.Struct, frozen=True):
    """As much of a projection as a process without its code must know."""

    tables: tuple[str, ...]
    tags: tuple[str, ...]
    schema: str

    @classmethod
    def of(cls, projector: Projector) -> "Definition":
        tags = sorted(kind.__tag__ for kind in projector.handlers)
        return cls(projector.tables, tuple(tags), "; ".join(projector.statements))


class Entry(NamedTuple):
    """A projection as the journal holds it."""

    version: int
    definition: Definition
    missed_from: int | None
    """The position of the first event that it has not applied, if there is one."""


class Comparison(NamedTuple):
    """The projections that one process has attached, compared with one state of the catalog."""

    catalog_version: int
    projectors: Mapping[str, Projector]
    behind: Sequence[Projector]
    """The attached projections that must be built, rebuilt or caught up before anyone reads."""
    attached_by_tag: Mapping[str, Sequence[Projector]]
    unattached_by_tag: Mapping[str, Sequence[str]]
    """The names of projections that are up to date, and whose code this process lacks."""


def read_entries(session: Session) -> dict[str, Entry]:
    """Return the projections that the journal holds, by name."""
    rows = session.execute("SELECT name, version, definition, missed_from FROM journal_projections")
    try:
        return {
            name: Entry(version, msgspec.json.decode(definition, type=Definition), missed_from)
            for name, version, definition, missed_from in sorted(rows)
        }
    except (msgspec.DecodeError, TypeError):
        raise Damaged("the list of projections is damaged: run `journal salvage`") from None


def add_projectors(
    projectors: Mapping[str, Projector], more: Iterable[Projector], types: EventTypes
) -> dict[str, Projector]:
    """Return `projectors` together with `more`, and add the new ones' event classes to `types`."""
    together = dict(projectors)
    for projector in more:
        if together.setdefault(projector.name, projector) is not projector:
            raise BadDefinition(f"two projections are named {projector.name!r}: rename one")
        if projector.name not in projectors:
            types.add(projector.handlers)
    return together


def compare(version: int, entries: Mapping[str, Entry], projectors: Mapping[str, Projector]) -> Comparison:
    """Compare the attached projections with the catalog, and refuse any whose code is too old."""
    behind = [projector for projector in projectors.values() if _is_behind(projector, entries)]
    attached: dict[str, list[Projector]] = {}
    for projector in projectors.values():
        for kind in projector.handlers:
            attached.setdefault(kind.__tag__, []).append(projector)
    unattached: dict[str, list[str]] = {}
    for name, entry in entries.items():
        if name not in projectors and entry.missed_from is None:
            for tag in entry.definition.tags:
                unattached.setdefault(tag, []).append(name)
    return Comparison(version, projectors, behind, attached, unattached)


def _is_behind(projector: Projector, entries: Mapping[str, Entry]) -> bool:
    entry = entries.get(projector.name)
    if entry is None or entry.version < projector.version:
        return True
    _refuse_newer(entry, projector)
    if entry.definition != Definition.of(projector):
        raise BadDefinition(
            f"the schema or the events of projection {projector.name!r} have changed: "
            f"raise its version to {projector.version + 1}"
        )
    return entry.missed_from is not None


def _refuse_newer(entry: Entry, projector: Projector) -> None:
    if entry.version > projector.version:
        raise TooNew(
            f"the journal holds version {entry.version} of projection {projector.name!r}, "
            f"and this code has version {projector.version}: upgrade it"
        )


def reset(
    session: Session, projector: Projector, entries: Mapping[str, Entry]
) -> AbstractContextManager[Session]:
    """Give a session in which a projection has empty tables, which take the place of any that it had."""
    for name, entry in entries.items():
        if name != projector.name and (shared := set(entry.definition.tables) & set(projector.tables)):
            raise BadDefinition(
                f"projections {name!r} and {projector.name!r} both have a table {min(shared)}: rename it"
            )
    old_schema = ""
    if held := entries.get(projector.name):
        _refuse_newer(held, projector)
        old_schema = held.definition.schema
    return session.replacing(old_schema, projector.statements)


def write_entry(session: Session, name: str, entry: Entry) -> None:
    """Replace what the catalog says of one projection."""
    session.execute("DELETE FROM journal_projections WHERE name = ?", (name,))
    session.execute(
        "INSERT INTO journal_projections VALUES (?, ?, ?, ?)",
        (name, entry.version, msgspec.json.encode(entry.definition).decode(), entry.missed_from),
    )
    session.execute(_RAISE_VERSION)


def mark_current(session: Session, projector: Projector) -> None:
    """Note that a projection has applied every event."""
    write_entry(session, projector.name, Entry(projector.version, Definition.of(projector), None))


def mark_missed(session: Session, names: Iterable[str], position: int) -> None:
    """Note that these projections lack the events from a position on."""
    session.execute_many(
        "UPDATE journal_projections SET missed_from = ? WHERE name = ? AND missed_from IS NULL",
        [(position, name) for name in names],
    )
    session.execute(_RAISE_VERSION)
