"""One call of an action or a flow, as a step: its input, its keys, and how it is recorded."""

import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import msgspec

from flowkit.definition.action import Action
from flowkit.definition.fingerprints import FILLED, Note, unrecorded
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.nodes import Call, Node
from flowkit.definition.origins import describe_difference, is_same_code
from flowkit.definition.references import Known
from flowkit.engine.derived_values import recorded_values, store_derived
from flowkit.engine.previews import describe_inputs, preview_of
from flowkit.engine.steps.run import ActiveRun
from flowkit.errors import InvalidValue, PlanError, UncanonicalIdempotencyKey
from flowkit.plan.cells import Cell
from flowkit.plan.first_defaults import with_first_defaults
from flowkit.values.canonical import Uncanonical, canonical_json
from flowkit.values.codec import RECORDED_DEPTH, ValueCodec
from flowkit.values.masking import any_revealed, refuse_secret
from projections.flows import StepRecord
from projections.flows.events import Quota, StepStarted

_ID: ValueCodec[str] = ValueCodec(str)


def result_codec(node: Call[Any]) -> ValueCodec[Any]:
    return _ID if node.via == "detached" else node.target.contract.result


class StepCall:
    """What all of a step's attempts share. Its input and key are known once `prepare` has returned."""

    def __init__(self, run: ActiveRun, cell: Cell) -> None:
        node = cell.vertex.node
        assert isinstance(node, Call)
        self.run = run
        self.cell = cell
        self.node: Call[Any] = node
        self.target = node.target
        self.name = node.target.name
        self.address = cell.address
        self.ceiling = cell.ceiling
        self.is_child = node.via != "step" or node.target.pool not in ("", run.pool)
        """Whether its work is a run of its own. A step for another pool than its run's is one."""
        self.arguments: Mapping[str, Known] = {}
        self.declared_key: str | None = None
        self.key_is_object = False
        self.quotas: tuple[Quota, ...] = ()
        self.result: tuple[Any, ...] = ()
        """Its result as a replay would see it, once that is at hand."""
        self.error: BaseException | None = None
        """The exception that its last attempt raised."""
        self._given = cell.arguments
        self._input = b"{}"

    @property
    def record(self) -> StepRecord | None:
        """What the run's history knows of the step."""
        return self.run.history.steps.get(self.address)

    @cached_property
    def invocation_key(self) -> str:
        """A key that all of this step's attempts share, and no other step."""
        history = self.run.history
        return digest(
            self.run.id, history.round, self.address, history.generations.get(self.address, 0), size=16
        )

    @property
    def priority(self) -> int:
        return self.run.priority + self.cell.vertex.priority

    @property
    def is_irreversible(self) -> bool:
        return isinstance(self.target, Action) and self.target.tier == "irreversible" and not self.is_child

    def prepare(self) -> None:
        """Work out the input and the key, or raise if they cannot be stored."""
        history, record = self.run.history, self.record
        self._store_input()
        if isinstance(self.target, Action) and self.target.idempotency_key is not None:
            self.declared_key = self._key_text(self.target.idempotency_key)
        if record is not None and record.idempotency_key is not None:
            self.declared_key = record.idempotency_key  # The other side has seen it, whatever the code says.
        if self.target.limits and isinstance(self.target, Action):
            self.quotas = self.target.limits.quotas(self.arguments, partial(recorded_values, history))
        if record is None and any_revealed():
            # A key is recorded whole, and so is the input of a child or a question.
            whole = self._input if self.is_child or self.target.built_in else b""
            for part in (whole, self.declared_key or ""):
                refuse_secret(part, self.name, recorded=recorded_values(history))

    def difference_from(self, record: StepRecord) -> Callable[[str], str] | None:
        """If the record is of another call, return a function from the step's label to an explanation."""
        if record.status in ("abandoned", "reopened") or record.is_kept:
            return None
        theirs, ours = record.origin, self.target.origin
        if (
            theirs
            and ours
            and not is_same_code(theirs, ours, steps=tuple if record.settled else self.run.history.step_names)
        ):
            return lambda label: (
                f"{label} was a namesake's step: {describe_difference(theirs, ours)}. "
                "Bring the first back, or adopt the run to have that step run again"
            )
        given = self._changed_input(record)
        return None if given is None else lambda label: describe_inputs(label, record.preview, given)

    def preview(self) -> str:
        """Return the start of the input as it would be recorded, or nothing if it cannot be stored."""
        with suppress(InvalidValue):
            self._store_input()
            return preview_of(self._input)
        return ""

    def invoke(self, function: Any) -> Any:
        """Call a function of the step's arguments, with copies that nobody else holds."""
        contract = self.target.contract
        return contract.invoke(function, contract.fresh(self.arguments))

    def started(self, attempt: int, snapshot: str | None = None, began_at: int | None = None) -> StepStarted:
        """Return the event that starts an attempt."""
        origin, vertex, recorded = self.target.origin, self.cell.vertex, self.run.history.notes
        input_digest, notes = vertex.input_digest, vertex.notes
        if not input_digest:
            input = self.target.contract.fingerprint(self.arguments, recorded)
            input_digest, notes = input.digest, (*notes, *input.notes)
        return StepStarted(
            step=self.address,
            name=self.name,
            preview=preview_of(self._input),
            attempt=attempt,
            tier=self.target.tier if isinstance(self.target, Action) else "sealed",
            idempotency_key=self.declared_key,
            snapshot=snapshot,
            began_at=began_at,
            input_digest=input_digest,
            notes=unrecorded(notes, recorded) if notes else (),
            cause=self.cell.vertex.cause,
            seen=self.cell.vertex.seen,
            built_in=self.target.built_in,
            origin=None if self.run.history.origins.get(self.name) == [origin] else origin,
            commits_outside=self.declared_key is not None and self._has_commit_records(),
        )

    def store(self, value: object) -> msgspec.Raw:
        """Return a result as JSON, and keep it as it will be read back."""
        if isinstance(value, Node):
            message = f"{self.name} returned {value!r}, which would never run: await it, or call `.run()`"
            raise PlanError("node_as_value", message, value.site)
        codec, what = result_codec(self.node), f"the result of {self.name}"
        if self.is_child or self.target.built_in:  # It has been read from the journal.
            data, copy = codec.encoding.round_trip(value, what, RECORDED_DEPTH)
        else:
            data, copy = codec.round_trip(value, what)
            refuse_secret(data, what, recorded=recorded_values(self.run.history))
        self.result = (copy,)
        return msgspec.Raw(data)

    def note_defaults(self, noted: dict[Note, None]) -> Mapping[str, Any]:
        """Return the arguments with the defaults that the step's code first had, or else note today's."""
        notes = self.run.history.notes
        return with_first_defaults(self.target.contract, self._given, self.invocation_key, notes, noted)

    def _has_commit_records(self) -> bool:
        return self.is_irreversible and self.run.services.registry.commit_records_of(self.target) is not None

    def _store_input(self) -> None:
        contract, history = self.target.contract, self.run.history
        given = self.note_defaults({}) if history.notes and history.enclosed_by(self.address) else self._given
        self.arguments = store_derived(partial(contract.store, given), history)
        self._input = contract.encode(self.arguments)

    def _changed_input(self, record: StepRecord) -> str | None:
        is_comparable = record.input_digest or (self.node.reads and record.preview.endswith("}"))
        is_root = not (self.cell.vertex.readers or self.cell.frame.owner)  # Its input is the recorded one.
        if self.node.own_key or is_root or not is_comparable:
            return None
        if record.input_digest and record.input_digest == self.cell.vertex.input_digest:
            return None
        try:
            self._store_input()
        except InvalidValue as error:
            return f"one that does not fit ({error})"
        contract = self.target.contract
        if record.input_digest:
            is_same = contract.fingerprint(self.arguments, self.run.history.notes).matches(
                record.input_digest
            )
        else:
            is_same = self._input == record.preview.encode() or not self._differs_from(record.preview)
        return None if is_same else preview_of(self._input)

    def _differs_from(self, preview: str) -> bool:
        """A step of the first release has no digest, but its preview may hold all of its input.

        A list may have been made of a set, which had no order then. And each reading of the preview
        gives a new field another value, if its factory varies.
        """
        contract, notes = self.target.contract, self.run.history.notes
        filled = {each.removesuffix(FILLED).rpartition(".")[2] for each in notes if each.endswith(FILLED)}
        new = {name for name in filled if f'"{name}"' not in preview}
        with suppress(InvalidValue):
            inputs = contract.decode(preview.encode()), self.arguments
            before, now = (
                _comparable(material_of({name: known.keyed for name, known in each.items()}, class_name), new)
                for each in inputs
            )
            return "<secret" not in preview and before != now
        return False

    def _key_text(self, key: Any) -> str:
        try:
            key = self.invoke(key) if callable(key) else key
        except Exception as error:
            raise UncanonicalIdempotencyKey(f"the key of {self.name} raised {error!r}") from error
        if not isinstance(key, str | Mapping) or key == "":
            raise UncanonicalIdempotencyKey(
                f"the key of {self.name} must be text or a dict, not {reprlib.repr(key)}"
            )
        self.key_is_object = isinstance(key, Mapping)
        try:
            text = canonical_json(key if isinstance(key, str) else dict(key)).decode()
        except Uncanonical as error:
            raise UncanonicalIdempotencyKey(f"the key of {self.name} is not plain JSON: {error}") from None
        return key if isinstance(key, str) else text


def _comparable(material: object, new_fields: set[str]) -> object:
    if not isinstance(material, list):
        return material
    if len(material) == 2 and isinstance(material[0], str) and material[0] in new_fields:
        return None
    parts = [_comparable(part, new_fields) for part in material]
    return sorted(parts, key=repr) if material[:1] == ["list"] else parts
