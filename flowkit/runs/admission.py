"""Starting a run, or joining the one that already has its id."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import Context
from hashlib import sha256
from typing import Any

import msgspec

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.definition.identity import (
    complete_material,
    digest,
    first_release_material,
    material_of_arguments,
)
from flowkit.definition.origins import describe_difference, is_same_code
from flowkit.definition.references import Known
from flowkit.definition.variables import first_difference
from flowkit.errors import FlowCycleDetected, IdentityConflict, InvalidValue, Refused
from flowkit.plan.graph import Graph
from flowkit.runs import transitions
from flowkit.runs.fair_order import foreseen_key, place_in_line
from flowkit.runs.labelling import inherited_from
from flowkit.runs.lookup import existing, refuse_if_pruned
from flowkit.values.masking import refuse_secret
from journal import Transaction, WriteTransaction
from journal.common.names import name_fault
from journal.common.terminal import one_line
from projections.flows import History, Run, links, runs
from projections.flows.events import ChildLinked, Origin, Quota, RunPlanned, RunStarted, stream_of

MAX_ID_CHARACTERS = 256


class Request(msgspec.Struct, frozen=True):
    """A run that someone wants."""

    id: str
    target: Declaration[..., Any]
    arguments: Mapping[str, Known]
    ceiling: Ceiling
    graph: Graph | None = None
    planned: RunPlanned | None = None
    parent: str | None = None
    labels: Mapping[str, str] | None = None
    step: str = ""
    """The address of the parent's step whose code asks for it."""
    made_up: bool = False
    """Whether the id is random, and so has never been used."""
    deadline_ms: int | None = None
    """How long the caller allows it, whatever its flow does."""
    priority: int = 0
    earlier_id: str | None = None
    """If the id is a digest of the input, the one that 0.1.0 would have given. Other inputs may share it."""
    variables: dict[str, msgspec.Raw] = {}
    """The propagated context variables that a new run stores."""
    significant: Mapping[str, str] = {}
    """The JSON of those of them that a run must have already, to be joined."""
    make_headers: Callable[[str, str], dict[str, str]] | None = None
    """Called with the id and the flow's name, if the run turns out to be new."""
    context: Context | None = None
    """Its `variables`, for its limits' keys. A commit has the context of whoever asked for it first."""
    lent: Context | None = None
    """The context of a caller who waits for the result."""


def id_for_key(flow: str, key: str) -> str:
    """Return the id of the one run of a flow that has a key."""
    if not isinstance(key, str) or not key.isprintable():
        raise Refused(
            "invalid_key", f"the key of a run of {flow} must be printable text, not {reprlib.repr(key)}"
        )
    return sha256(msgspec.json.encode([flow, key])).hexdigest()


def digest_of(arguments: Mapping[str, Known]) -> str:
    """Return the digest that names a run's input. Derived ids are made of it, so it may never change."""
    return digest(material_of_arguments(arguments, complete_material), size=16)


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
        start_unclaimed(tx, request)
    return known


def start_unclaimed(tx: WriteTransaction, request: Request) -> None:
    """Start a run for any worker, and put it in line if it has limits."""
    started, *plan = first_events(tx, request)
    quotas = _quotas_of(request) if request.planned and not started.limits else ()
    is_only_step = bool(quotas and quotas[0].key)
    if not (started.limits or is_only_step):
        key = _context_of(request).run(foreseen_key, request.target, request.arguments, request.graph)
        started = msgspec.structs.replace(started, fair_key=key, place=place_in_line(tx, key))
    transitions.start(tx, request.id, started, *plan)
    if started.limits:
        transitions.queue_run(tx, request.id)
    elif request.planned and is_only_step:
        transitions.queue_only_step(tx, request.id, request.planned.outline[-1].key, quotas[0])


def _quotas_of(request: Request) -> tuple[Quota, ...]:
    limits = request.target.limits
    return _context_of(request).run(limits.quotas, request.arguments) if limits else ()


def _context_of(request: Request) -> Context:
    return request.context.copy() if request.context else Context()


def checked_priority(priority: int) -> int:
    """Return a run's priority, or refuse it."""
    if not isinstance(priority, int) or isinstance(priority, bool) or abs(priority) > runs.MAX_PRIORITY:
        bounds = f"{-runs.MAX_PRIORITY:,} to {runs.MAX_PRIORITY:,}"
        raise Refused("invalid_priority", f"a priority is a whole number from {bounds}, not {priority!r:.40}")
    return int(priority)


def joined(tx: Transaction, request: Request) -> Run | None:
    """Return the run that a request would join, or nothing if its id is free. Otherwise refuse it."""
    # A writer remembers a stream's version, so the append that follows gets it for nothing.
    if tx.version(stream_of(checked_id(request.id))) == 0:
        if not request.made_up:
            refuse_if_pruned(tx, request.id)
        return None
    known = existing(tx, request.id)
    _check_identity(tx, known, request)
    return known


def first_events(tx: Transaction, request: Request) -> tuple[RunStarted, *tuple[RunPlanned, ...]]:
    """Return the events that start a run."""
    target = request.target
    flow = target if isinstance(target, Flow) else None
    allowed = flow.deadline_ms if flow else None
    if request.deadline_ms:
        allowed = min(request.deadline_ms, allowed or request.deadline_ms)
    labels = inherited_from(existing(tx, request.parent)) if request.parent else {}
    started = RunStarted(
        flow=target.name,
        input=msgspec.Raw(target.contract.encode(request.arguments)),
        input_digest=digest_of(request.arguments),
        ceiling=request.ceiling.groups,
        pool=target.pool,
        parent=request.parent,
        deadline=tx.now + allowed if allowed else None,
        max_rounds=flow.max_rounds if flow else None,
        priority=max(-runs.MAX_PRIORITY, min(request.priority, runs.MAX_PRIORITY)),
        limits=_quotas_of(request) if flow else (),
        labels={**labels, **(request.labels or {})},
        origin=target.origin,
        notes=target.contract.notes_on(request.arguments),
        variables=request.variables,
    )
    if request.planned is not None:  # Or it is a child, or a trigger's run, which has no caller to tell.
        refuse_secret(started.input, f"the input of {target.name}")
        refuse_secret(request.id, "the run's id")
    if request.make_headers is not None:
        started = msgspec.structs.replace(started, headers=request.make_headers(request.id, target.name))
    return (started,) if request.planned is None else (started, request.planned)


def link(
    tx: WriteTransaction, parent: str, child: str, *, awaited: bool, step: str = "", has_undo: bool = False
) -> None:
    """Record that one run asked for another, unless that would make it its own descendant."""
    if child == parent or links.has_children(tx, child):
        _refuse_cycle(tx, parent, child)
    tx.append(stream_of(parent), ChildLinked(child, awaited, step, has_undo))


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


def _check_identity(tx: Transaction, run: Run, request: Request) -> None:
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
    if not _has_input(tx, run, started, request):
        raise conflict("payload", bytes(started.input).decode(), contract.encode(request.arguments).decode())
    if not request.ceiling.covers(Ceiling(started.ceiling)):
        raise conflict("capabilities", started.ceiling or "unlimited", request.ceiling.groups)
    if name := first_difference(request.significant, started.variables):
        had = bytes(started.variables[name]).decode() if name in started.variables else "unset"
        raise conflict("context", f"{name}={had}", f"{name}={request.significant[name]}")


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


def _has_input(tx: Transaction, run: Run, started: RunStarted, request: Request) -> bool:
    """Whether a run was started by this call, though fields and defaults may have been edited since."""
    ours, contract = request.arguments, request.target.contract
    if run.input_digest == (input_digest := digest_of(ours)):
        return True
    try:
        stored = contract.decode(started.input)
    except InvalidValue:
        return False
    if digest_of(stored) == input_digest:
        return True
    if started.notes:
        notes = {
            subject: [text for each, text in started.notes if each == subject] for subject, _ in started.notes
        }
        return contract.fingerprint(ours, notes).matches(contract.fingerprint(stored, notes).digest)
    before, now = (material_of_arguments(each, first_release_material) for each in (stored, ours))
    return before == now and _may_be_of_first_release(tx, run)


def _plans_of(tx: Transaction, run: Run) -> Iterator[RunPlanned]:
    return (each.event for each in runs.events_after(tx, run.id, 1) if isinstance(each.event, RunPlanned))


def _may_be_of_first_release(tx: Transaction, run: Run) -> bool:
    return (first := next(_plans_of(tx, run), None)) is None or first.origins is None


def with_earlier_id(tx: Transaction, request: Request) -> Request:
    """Return a request under its earlier id, if the run with that id has this same input."""
    if request.earlier_id in (None, request.id) or (run := runs.find(tx, request.earlier_id or "")) is None:
        return request
    is_ours = _has_input(tx, run, runs.admission(tx, run.id), request)
    return msgspec.structs.replace(request, id=run.id) if is_ours else request
