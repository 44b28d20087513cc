"""Digests of inputs that can be found again after a default has changed, or a field has been added.

A fingerprint's digest covers all of a value. Beside it come notes: which fields each record had, and a digest
of each default that was in use. A run records the notes. When code that has been edited makes the call again,
the notes tell what its digest may have been before: without a field that was not there and has only its
default now, or with the earlier default in place of today's.

Only what has today's default is ever replaced, so a value that the caller has changed never matches.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, product
from typing import Any, NamedTuple, TypeAlias

from flowkit.definition.defaults import VARIES, defaults_of, is_default
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.references import Known, Reference, Template
from flowkit.values import tagged
from flowkit.values.copies import IMMUTABLE
from flowkit.values.differences import FIELDS_SET, generic_origin, state_of
from flowkit.values.forms import is_model, stored_fields
from flowkit.values.ordered_sets import class_of

Note: TypeAlias = tuple[str, str]
"""A subject, and what is said of it."""

Notes: TypeAlias = Mapping[str, Collection[str]]
"""All that a run has noted of each subject, oldest first. `docs/reference/format.md` lists the subjects."""

MAX_EARLIER_DIGESTS = 512
"""How many earlier forms of one input are tried."""

_MAX_SEPARATE_CHOICES = 6
"""The most defaults whose earlier values are tried independently, since the combinations multiply."""

FILLED = "?"
"""Ends the subject under which a run notes the values that a varying factory gave to its old records."""


class _ReadOptions(NamedTuple):
    """How one value is read. `leaf` describes each part that has no record in it."""

    leaf: Callable[[Any], object]
    declared: Collection[type] = ()
    has_more_than_fields: bool = False


class ValueDescriber:
    """Describes values: as they are, or with `choices`, one for each note in turn, as they once were."""

    def __init__(self, recorded: Notes, choices: Iterator[str] | None = None) -> None:
        self.notes: list[Note] = []
        self._recorded = recorded
        self._choices = choices

    @property
    def is_plain(self) -> bool:
        """Whether it describes values as they are today, so that a description can be reused."""
        return type(self) is ValueDescriber and self._choices is None

    def stored(self, argument: Known, declared: Collection[type] = ()) -> object:
        """Describe every part of an argument, or raise `Unstorable` if only its annotation knows how.

        The `declared` classes are not named, so that they may be renamed.
        """
        has_more_than_fields = b'"$exact"' in argument.data or b'"$codec"' in argument.data
        return self._read(argument.value, _ReadOptions(_as_data, declared, has_more_than_fields))

    def planned(self, value: object, other: Callable[[Any], object]) -> object:
        """Describe what a plan holds. `other` describes references, and whatever is not data."""
        return self._read(value, _ReadOptions(partial(material_of, other=other)))

    def fields(
        self, owner: str, digests: dict[str, str], omitted: Collection[str], optional: Collection[str]
    ) -> object:
        """Describe a record or a call by its members' digests.

        Those that are `omitted` have been given their defaults, and those that are `optional` equal them.
        """
        had = self._choose(owner, " ".join(sorted(digests)))
        for name in omitted:
            digests[name] = self._choose(f"{owner}.{name}", digests[name])
        gained = set(optional).difference(had.split()) if self._choices else ()
        return [(name, digests[name]) for name in sorted(digests) if name not in gained]

    def _choose(self, subject: str, today: str) -> str:
        self.notes.append((subject, today))
        return next(self._choices, today) if self._choices else today

    def _read(self, value: Any, options: _ReadOptions) -> object:
        kind: Any = class_of(value)
        if kind in IMMUTABLE or kind is Reference:
            return options.leaf(value)
        if kind is Known:
            return self._read(value.value, options)
        if kind is Template:
            value, members = value.model, dict(zip(value.names, value.parts, strict=True))
            kind = type(value)
        elif kind in (list, tuple, set, frozenset, dict):
            if kind is not dict and IMMUTABLE.issuperset(map(type, value)):
                return options.leaf(value)
            members = value if kind is dict else dict(enumerate(value))
        elif stored_fields(kind):
            members = _members_of(value, options.has_more_than_fields)
        else:
            return options.leaf(value)
        if kind in (list, tuple):
            return [kind.__name__, [self._read(each, options) for each in members.values()]]
        if kind in (set, frozenset):
            return ["set", sorted(digest(self._read(each, options)) for each in members.values())]
        if not stored_fields(kind):
            pairs = (digest(options.leaf(key), self._read(each, options)) for key, each in members.items())
            return [kind.__name__, sorted(pairs)]
        members |= getattr(value, "__matched_as__", {})
        digests = {name: digest(self._read(each, options)) for name, each in members.items()}
        owner, defaults = _subject_of(kind), defaults_of(kind)
        omitted = [name for name in defaults if name in members and is_default(members[name], defaults[name])]
        varying = (name for name, default in defaults.items() if default is VARIES and name in members)
        optional = [*omitted, *(name for name in varying if self._is_from_factory(kind, name, members))]
        self.on_record(kind, members, optional)
        return [
            "" if kind in options.declared else kind.__name__,
            self.fields(owner, digests, omitted, optional),
        ]

    def _is_from_factory(self, kind: Any, name: str, members: dict[str, Any]) -> bool:
        """Return whether a field's value is known to come from its default factory.

        A model records that. For any other record, this run must have seen the value filled in.
        """
        if FIELDS_SET in members:
            return name not in members[FIELDS_SET]
        filled = self._recorded.get(f"{_subject_of(kind)}.{name}{FILLED}")
        return filled is not None and filled_note(kind, name, members[name])[1] in filled

    def on_record(self, kind: Any, members: Mapping[str, object], optional: Collection[str]) -> None:
        """Called for each record that is read, with the fields that have only their defaults."""


class Fingerprint:
    """The digest of what `describe` makes with a describer, and the notes to record with it."""

    __slots__ = ("_describe", "_recorded", "digest", "notes")

    def __init__(self, describe: Callable[[ValueDescriber], object], recorded: Notes) -> None:
        describer = ValueDescriber(recorded)
        self.digest = digest(describe(describer))
        self.notes = describer.notes
        self._describe = describe
        self._recorded = recorded

    def earlier(self) -> Iterator[str]:
        """Yield the digests that the same call may have had under the code that the run has seen."""
        options = {note: texts for note in set(self.notes) if len(texts := self._options(*note)) > 1}
        tried = (
            chain(self._choices(options, apart=False), self._choices(options, apart=True)) if options else ()
        )
        for choices in islice(tried, MAX_EARLIER_DIGESTS):
            if (
                found := digest(self._describe(ValueDescriber(self._recorded, iter(choices))))
            ) != self.digest:
                yield found

    def matches(self, recorded: str) -> bool:
        return recorded == self.digest or recorded in self.earlier()

    def _options(self, subject: str, today: str) -> list[str]:
        # Nothing is noted of a function until it has a parameter with a default.
        unnoted = [""] if subject.endswith("()") else []
        return [*dict.fromkeys([*self._recorded.get(subject, ()), today, *unnoted])]

    def _choices(self, options: dict[Note, list[str]], *, apart: bool) -> Iterator[list[str]]:
        """Yield a text for each note in turn. Equal notes get the same, unless they are taken `apart`.

        That is for a record which was given the very value that others now have by default.
        """
        lists = [note for note in dict.fromkeys(self.notes) if note in options and _lists_fields(note)]
        for had in product(*map(options.__getitem__, lists)):
            fields = {owner: text for (owner, _), text in zip(lists, had, strict=True)}
            places = {
                at: (note, at if apart else 0)
                for at, note in enumerate(self.notes)
                if note in options and not _lists_fields(note) and _was_there(note, fields)
            }
            groups = list(dict.fromkeys(places.values()))
            if apart and not len({note for note, _ in groups}) < len(groups) <= _MAX_SEPARATE_CHOICES:
                continue
            for texts in product(*(options[note] for note, _ in groups)):
                chosen = dict(zip(groups, texts, strict=True))
                yield [
                    chosen[places[at]] if at in places else fields.get(*note)
                    for at, note in enumerate(self.notes)
                ]


def filled_note(kind: Any, field: str, value: object) -> Note:
    """Return the note that a field's factory gave this value to a record which was stored without it."""
    return f"{_subject_of(kind)}.{field}{FILLED}", digest(material_of(value, class_name))


def unrecorded(notes: Iterable[Note], recorded: Notes) -> tuple[Note, ...]:
    """Return the notes that a run has yet to record."""
    return tuple(note for note in dict.fromkeys(notes) if note[1] not in recorded.get(note[0], ()))


def _subject_of(kind: Any) -> str:
    """Return the name that notes use for a class.

    It has no module, since a script's changes when it is imported.
    """
    return f"{generic_origin(kind).__qualname__}{{}}"


def _lists_fields(note: Note) -> bool:
    return note[0].endswith(("()", "{}"))


def _was_there(default: Note, fields: Mapping[str, str]) -> bool:
    owner, _, name = default[0].rpartition(".")
    return owner not in fields or name in fields[owner].split()


def _members_of(record: Any, has_more_than_fields: bool) -> dict[str, Any]:
    kind: Any = type(record)
    members = {name: getattr(record, name) for name in stored_fields(kind) if hasattr(record, name)}
    if has_more_than_fields:
        members |= state_of(record) or {}
    if is_model(kind):
        members |= {FIELDS_SET: sorted(record.model_fields_set), "__pydantic_extra__": record.model_extra}
    return members


def _as_data(value: object) -> object:
    return tagged.to_data(value, "$", type(value))
