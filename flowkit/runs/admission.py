"""Starting a run, or joining the one that already has its id."""

import reprlib
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.contract import (
    digest_of,
    first_release_digest_of,
    given_digest,
    is_same_to_first_release,
)
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.definition.origins import describe_difference, is_same_code
from flowkit.definition.references import Known
from flowkit.errors import FlowCycleDetected, IdentityConflict, InvalidValue, Refused
from flowkit.runs import transitions
from flowkit.runs.lookup import existing, refuse_if_pruned
from flowkit.values.masking import refuse_secret
from journal import Journal, Transaction, WriteTransaction
from journal.common.names import name_fault
from journal.common.terminal import one_line
from projections.flows import History, Run, links, runs
from projections.flows.events import ChildLinked, Origin, RunPlanned, RunStarted, stream_of

MAX_ID_CHARACTERS = 256


class Request(msgspec.Struct, frozen=True):
    """A run that someone wants."""

    id: str
    target: Declaration[..., Any]
    arguments: Mapping[str, Known]
    ceiling: Ceiling
    planned: RunPlanned | None = None
    parent: str | None = None
    labels: Mapping[str, str] | None = None
    step: str = ""
    """The address of the parent's step whose code asks for it."""
    made_up: bool = False
    """Whether the id is random, and so has never been used."""
    deadline_ms: int | None = None
    """How long the caller allows it, whatever its flow does."""
    is_derived: bool = False
    """Whether the id is a digest of the input."""


def id_for_key(flow: str, key: str) -> str:
    """Return the id of the one run of a flow that has a key."""
    if not isinstance(key, str) or not key.isprintable():
        raise Refused(
            "invalid_key", f"the key of a run of {flow} must be printable text, not {reprlib.repr(key)}"
        )
    return sha256(msgspec.json.encode([flow, key])).hexdigest()


def declared_id(target: Declaration[..., Any], arguments: Mapping[str, Known]) -> str | None:
    """Return the id that a flow's own `idempotency_key` gives a run, if it has one."""
    if not isinstance(target, Flow) or (key := target.idempotency_key) is None:
        return None
    contract = target.contract
    return id_for_key(target.name, contract.invoke(key, contract.fresh(arguments)) if callable(key) else key)


def checked_id(id: str) -> str:
    """Return a run's id, or refuse it."""
    if fault := name_fault(id, "an id", MAX_ID_CHARACTERS):
        raise Refused("invalid_id", fault)
    return id


def admit(tx: WriteTransaction, request: Request) -> Run | None:
    """Start the run. If it exists already, check that it is the same work, and return it.

    The id of a pruned run raises `RunPruned`, before anything is appended.
    """
    known = joined(tx, request)
    if known is None:
        transitions.start(tx, request.id, *first_events(request, tx.now))
    return known


def joined(tx: WriteTransaction, request: Request) -> Run | None:
    """Return the run that a request would join, or nothing if its id is free. Otherwise refuse it."""
    # A writer remembers a stream's version, so the append that follows gets it for nothing.
    if tx.version(stream_of(checked_id(request.id))) == 0:
        if not request.made_up:
            refuse_if_pruned(tx, request.id)
        return None
    known = existing(tx, request.id)
    _check_identity(tx, known, request, digest_of(request.arguments))
    return known


def first_events(request: Request, now: int) -> tuple[RunStarted, *tuple[RunPlanned, ...]]:
    """Return the events that start a run."""
    target = request.target
    flow = target if isinstance(target, Flow) else None
    allowed = flow.deadline_ms if flow else None
    if request.deadline_ms:
        allowed = min(request.deadline_ms, allowed or request.deadline_ms)
    started = RunStarted(
        flow=target.name,
        input=msgspec.Raw(target.contract.encode(request.arguments)),
        input_digest=digest_of(request.arguments),
        ceiling=request.ceiling.groups,
        pool=target.pool,
        parent=request.parent,
        deadline=now + allowed if allowed else None,
        max_rounds=flow.max_rounds if flow else None,
        labels=dict(request.labels or {}),
        origin=target.origin,
        given_digest=given_digest(target.contract, request.arguments),
    )
    if request.planned is None:  # A child, or a trigger's run, which has no caller to tell.
        return (started,)
    refuse_secret(started.input, f"the input of {target.name}")
    refuse_secret(request.id, "the run's id")
    return started, request.planned


def link(tx: WriteTransaction, parent: str, child: str, *, awaited: bool, step: str = "") -> None:
    """Record that one run asked for another, unless that would make it its own descendant."""
    if child == parent or links.has_children(tx, child):
        _refuse_cycle(tx, parent, child)
    tx.append(stream_of(parent), ChildLinked(child, awaited, step))


def _refuse_cycle(tx: Transaction, parent: str, child: str) -> None:
    below: dict[str, str | None] = {parent: None}
    pending = [parent]
    while pending and child not in below:
        descendant = pending.pop()
        unseen = [ancestor for ancestor in links.parents(tx, descendant) if ancestor not in below]
        below |= dict.fromkeys(unseen, descendant)
        pending += unseen
    if child in below:
        path = [child]
        while (following := below[path[-1]]) is not None:
            path.append(following)
        raise FlowCycleDetected([*path, child])


def _check_identity(tx: Transaction, run: Run, request: Request, input_digest: str) -> None:
    def conflict(field: str, expected: object, actual: object) -> IdentityConflict:
        return IdentityConflict(
            run.id, field, one_line(str(expected), 200), one_line(str(actual), 200), run.status.value
        )

    if run.flow != request.target.name:
        raise conflict("flow", run.flow, request.target.name)
    contract = request.target.contract
    started, ours = runs.admission(tx, run.id), request.target.origin
    theirs = _foreign_origin(tx, run, started, request)
    if theirs and ours:
        raise conflict(
            "flow", run.flow, f"a namesake that needs its own `name=` ({describe_difference(theirs, ours)})"
        )
    # The stored input is read again, since the flow may have gained a parameter, or changed a default.
    is_same = run.input_digest == input_digest or _reads_as(tx, run, request, input_digest)
    if not (is_same or started.given_digest == (given_digest(contract, request.arguments) or None)):
        raise conflict("payload", bytes(started.input).decode(), contract.encode(request.arguments).decode())
    if not request.ceiling.covers(Ceiling(started.ceiling)):
        raise conflict("capabilities", started.ceiling or "unlimited", request.ceiling.groups)


def _foreign_origin(tx: Transaction, run: Run, started: RunStarted, request: Request) -> Origin | None:
    """Return the origin of a run's flow, if the request's is neither that nor one that it has adopted."""

    def is_ours(origin: Origin | None) -> bool:
        return is_same_code(origin, request.target.origin, is_root=True, steps=steps)

    def steps() -> set[str]:
        return set() if run.status.ended else History.read(tx, run).step_names()

    if is_ours(started.origin):
        return None
    return (
        None if any(plan.origin and is_ours(plan.origin) for plan in _plans_of(tx, run)) else started.origin
    )


def _reads_as(tx: Transaction, run: Run, request: Request, input_digest: str) -> bool:
    try:
        stored = request.target.contract.decode(runs.admission(tx, run.id).input)
    except InvalidValue:
        return False
    return digest_of(stored) == input_digest or (
        is_same_to_first_release(stored, request.arguments) and _may_be_of_first_release(tx, run)
    )


def _plans_of(tx: Transaction, run: Run) -> Iterator[RunPlanned]:
    return (each.event for each in runs.events_after(tx, run.id, 1) if isinstance(each.event, RunPlanned))


def _may_be_of_first_release(tx: Transaction, run: Run) -> bool:
    return (first := next(_plans_of(tx, run), None)) is None or first.origins is None


def with_earlier_id(journal: Journal, request: Request) -> Request:
    """Return a request whose id was derived, under the id that 0.1.0 derived if it ran this same input."""
    if not request.is_derived:
        return request
    id = id_for_key(request.target.name, first_release_digest_of(request.arguments))
    if id == request.id:
        return request
    with journal.read() as tx:
        exists = tx.version(stream_of(id)) > 0
        is_ours = exists and _reads_as(tx, existing(tx, id), request, digest_of(request.arguments))
    return msgspec.structs.replace(request, id=id) if is_ours else request
