"""Finding the keys that 0.1.0 gave to calls whose types have since gained fields or parameters.

0.1.0 noted no defaults. But a key is a digest of a call's types and literal arguments, so a guess at what is
new can be proved: leave it out of both, and the recorded key comes out. Only a default is left out.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain, combinations, islice
from typing import Any, NamedTuple

from flowkit.definition.declaration import Declaration
from flowkit.definition.defaults import defaults_of, is_default, records_within
from flowkit.definition.fingerprints import Notes, ValueDescriber
from flowkit.definition.identity import class_name
from flowkit.definition.nodes import Call
from flowkit.definition.references import Known
from flowkit.values.forms import form_of, is_typed_dict, required_keys

MAX_GUESSES = 512
"""For one call."""
MAX_WRONG_GUESSES = 8 * MAX_GUESSES
"""For one plan, or one run of an action's code."""
MAX_PLANS = 32


class Addition(NamedTuple):
    """A field or a parameter that may be new since 0.1.0.

    `among` is all the fields of its record, or the parameters of its call, since a key holds no class names.
    """

    name: str
    among: frozenset[str]


class FirstReleaseKeys:
    """Guesses which fields are new, until a plan's keys are those that 0.1.0 gave it.

    `recorded` has the name and the key of each step and fan-out that 0.1.0 planned.
    """

    def __init__(self, recorded: Iterable[tuple[str, str]], notes: Notes) -> None:
        self._recorded = list(recorded)
        self._keys = {key for _, key in self._recorded}
        self._notes = notes
        self._proved: dict[Addition, None] = {}
        self._wrong_guesses = 0
        self._unprovable: dict[Addition, None] = {}
        """What may be new in the nodes that have no key, which only the keys after them can show."""
        self._assume(())

    @property
    def unfound(self) -> int:
        """How many of the recorded keys the latest plan does not have."""
        return sum(map(len, self._unfound.values()))

    def assumptions(self) -> Iterator[None]:
        """Guess again and again at what is new in the nodes that have no key. Plan after each guess."""
        for added in islice(filter(None, self._guesses(list(self._unprovable))), MAX_PLANS):
            self._assume(added)
            yield

    def as_assumed(self, material: object, read: Callable[[ValueDescriber], object]) -> object:
        """Return the material of a constant or a callback, less the fields that are assumed to be new."""
        read(describer := _FieldDescriber(self._notes))
        return _without(material, self._assumed_of(describer.defaulted()))

    def note_found(self, name: str, key: str) -> None:
        self._unfound[name].discard(key)

    def base_of_call(
        self, call: Call[Any], arguments: list[tuple[str, object]], base: Callable[[str, object], str]
    ) -> str | None:
        """Return a call's recorded base, if it has one. `base` makes one of a declaration and arguments."""
        target = call.target

        def without(added: Collection[Addition]) -> str:
            types = [[name, _without(part, added)] for name, part in target.contract.material]
            # A question holds its answer's type as a schema, in which the fields are the keys of a dict.
            given = [(name, _without(part, added, in_dicts=target.built_in)) for name, part in arguments]
            kept = (
                [part for part in each if _parameter(call, part[0]) not in added] for each in (types, given)
            )
            return base(target.key_with(next(kept)), next(kept))

        if call.via == "handoff":
            return without(self._assumed_of(self._optional_in_call(call)))
        return self._search(call.name, lambda: self._optional_in_call(call), without)

    def base_of_items(self, items: object, material: object, base: Callable[[object], str]) -> str | None:
        """Like `base_of_call`, for a fan-out."""

        def optional() -> list[Addition]:
            (describer := _FieldDescriber(self._notes)).planned(items, class_name)
            return describer.defaulted()

        return self._search("each", optional, lambda added: base(_without(material, added)))

    def _search(
        self,
        name: str,
        optional: Callable[[], list[Addition]],
        without: Callable[[Collection[Addition]], str],
    ) -> str | None:
        if not self._unfound.get(name) or without(()) in self._keys:
            return None
        for count, added in enumerate(islice(self._guesses(optional()), MAX_GUESSES)):
            if (base := without(added)) in self._keys:
                self._proved |= dict.fromkeys(added)
                return base
            self._wrong_guesses += 1
            if self._wrong_guesses > MAX_WRONG_GUESSES and count:
                break
        return None

    def _guesses(self, optional: list[Addition]) -> Iterator[tuple[Addition, ...]]:
        """Yield sets of additions, the smallest first. Each has those that another key has proved."""
        proved = tuple(each for each in optional if each in self._proved)
        # They are reversed because new fields mostly come last.
        others = [each for each in reversed(optional) if each not in self._proved]
        return (proved + more for size in range(len(others) + 1) for more in combinations(others, size))

    def _assume(self, added: Collection[Addition]) -> None:
        self._assumed = added
        self._unfound: dict[str, set[str]] = defaultdict(set)
        for name, key in self._recorded:
            self._unfound[name].add(key)

    def _assumed_of(self, optional: list[Addition]) -> list[Addition]:
        self._unprovable |= dict.fromkeys(optional)
        return [each for each in optional if each in self._assumed]

    def _optional_in_call(self, call: Call[Any]) -> list[Addition]:
        describer = _FieldDescriber(self._notes)
        describer.planned(list(call.arguments.values()), class_name)
        fields = chain(_optional_fields(call.target), describer.optional)
        parameters = call.target.contract.signature.parameters
        return [each for each in dict.fromkeys(fields) if each not in describer.given] + [
            _parameter(call, name)
            for name, argument in call.arguments.items()
            if type(argument) is Known and is_default(argument.value, parameters[name].default)
        ]


class _FieldDescriber(ValueDescriber):
    """Finds the fields that have their defaults, and those that some record has been given."""

    def __init__(self, notes: Notes) -> None:
        super().__init__(notes)
        self.optional: dict[Addition, None] = {}
        self.given: set[Addition] = set()

    def defaulted(self) -> list[Addition]:
        return [each for each in self.optional if each not in self.given]

    def on_record(self, kind: Any, members: Mapping[str, object], optional: Collection[str]) -> None:
        among = frozenset(form_of(kind).parts)
        self.optional |= dict.fromkeys(Addition(name, among) for name in optional)
        self.given |= {Addition(name, among) for name in among if name not in optional}


def _parameter(call: Call[Any], name: str) -> Addition:
    return Addition(name, frozenset([f"{call.name}()"]))


def _optional_fields(target: Declaration[..., Any]) -> Iterator[Addition]:
    contract = target.contract
    for name in (*contract.signature.parameters, "return"):
        for kind in records_within(contract.annotation_of(name)):
            fields = form_of(kind).parts
            optional = fields.keys() - required_keys(kind) if is_typed_dict(kind) else defaults_of(kind)
            yield from (Addition(field, frozenset(fields)) for field in fields if field in optional)


def _without(material: Any, added: Collection[Addition], *, in_dicts: bool = False) -> Any:
    """Leave fields out of a type's signature, or a value's material. Both list them as pairs, by name."""
    if not added or type(material) is not list or not material:
        return material
    head, *parts = (_without(part, added, in_dicts=in_dicts) for part in material)
    if head == "union":
        return [head, *sorted(parts, key=repr)]
    is_record = all(type(part) is list and len(part) == 2 and type(part[0]) is str for part in parts)
    if not is_record or head == "list" or (head == "dict" and not in_dicts):
        return [head, *parts]
    among = frozenset(name for name, _ in parts)
    return [head, *(part for part in parts if Addition(part[0], among) not in added)]
