"""The work that every fault is let loose on: flows and a conversation in one journal.

Each action notes in a `World` that it ran, and how far the log had come by then. The world is a file
outside the journal, as a bank or a mail server is, so no fault takes a note back. `audit` then holds the
notes against the log.
"""

import asyncio
import os
import re
import time
from collections import Counter
from contextlib import suppress

from flowkit import (
    Engine,
    Node,
    Status,
    action,
    confirm,
    done,
    each,
    fail,
    flow,
    gather,
    sleep,
    step,
    wait_for,
)
from flowkit.runs.views import why_waiting
from journal import Clock, Event
from projections import flows, verify
from projections import square as facts
from projections.flows.events import StepCompleted
from square import Activity, Square, SquareError
from square.flows import Said, ask_in_square, on_mention, say
from tools.harness.processes import PATIENCE

PROJECTIONS = [flows.PROJECTION, facts.PROJECTION]

_EVERYTHING = 1_000_000


class LaterClock(Clock):
    """The real clock, put forward far enough that the leases of a machine that lost power have run out."""

    def now(self):
        return super().now() + 3_600_000


class World:
    def __init__(self, path, journal=None, on_note=lambda: None):
        self.path = path
        self._journal = journal
        self._on_note = on_note
        path.touch()

    def note(self, kind, label, detail=""):
        with self._journal.read() as tx:
            line = f"{os.getpid()} {tx.position} {kind} {label} {detail}\n"
        with self.path.open("a") as file:
            file.write(line)
        self._on_note()

    def notes(self, kind):
        """Return the label, the log's position and the detail of each note of one kind."""
        return [(label, int(at), detail) for _, at, noted, label, detail in self._lines() if noted == kind]

    def furthest(self):
        """Return the last position that anyone has seen."""
        return max((int(line[1]) for line in self._lines()), default=0)

    def _lines(self):
        return (line.split(" ") for line in self.path.read_text().splitlines())


class Booked(Event, tag="evidence.booked"):
    order: str


async def _effect(label, key=""):
    step().resource(World).note("ran", label, key)
    await asyncio.sleep(0.002)  # Leaves a fault time to fall between the effect and its record.
    return label


@action
async def work(label: str) -> str:
    return await _effect(label)


@action(tier="irreversible", idempotency_key=lambda order: f"key-of-{order}")
async def charge(order: str) -> str:
    return await _effect(f"{order}/charge", step().idempotency_key)


@action(tier="irreversible")
async def wire(order: str) -> str:
    return await _effect(f"{order}/wire")


@action
def pack(order: str) -> str:
    """A thread that reads every file in its folder, the journal's too, and runs nested steps."""
    for path in step().resource(World).path.parent.iterdir():
        with suppress(IsADirectoryError, FileNotFoundError):
            path.read_bytes()
    work(f"{order}/wrap").run()
    work(f"{order}/label").run()
    return "packed"


@action(transactional=True)
def book(order: str) -> None:
    step().tx.append("books", Booked(order))


@flow
def refunded(order: str, refund: str) -> Node[None]:
    return work(order).undo(lambda _: work(refund)).then(fail(LookupError("out of stock")))


@flow
def purchase(order: str) -> Node[Said | None]:
    prepared = gather(
        each([f"{order}/a", f"{order}/b"], work),
        pack(order),
        refunded.child(f"{order}/extra", f"{order}/refund").catch(LookupError, done()),
    )
    paid = prepared.then(charge(order)).then(sleep(0.005)).then(wait_for("stocked"))
    approved = paid.then(ask_in_square("shop", confirm(f"Approve {order}?"), to=["ops"]))
    shipped = wire(order).then(book(order)).then(say("shop", f"shipped {order}", to=["ops"]))
    return approved.branch(bool, then=shipped, otherwise=done())


@flow
def greet(activity: Activity) -> Node[Said]:
    return say("greeter", f"greeted {activity.id}", reply=activity.id)


def worker(journal, world):
    return Engine(journal, flows=[purchase], triggers=[on_mention("greeter", greet)], resources=[world])


def set_up_square(journal):
    """Return the journal's square, with everyone in it. Whatever is there already is left alone."""
    try:
        square = Square.open(journal)
    except SquareError:
        square = Square.build(journal, "A shop.")
    for name in ("ops", "guest", "greeter"):
        square.join(name)
    return square


def says(square):
    return [activity for activity in square.history() if activity.kind == "say"]


def unfinished(engine):
    """In one snapshot, or a run could move from a status not yet looked at to one that has been."""
    with engine.journal.read() as tx:
        statuses = [status for status in Status if not status.ended]
        return list(flows.search.matching(tx, flows.search.Filter(statuses=tuple(statuses))))


def directly(call):
    return call()


def speak(square, world, label, do=directly):
    world.note("tried", label)
    do(lambda: square.participant("guest").express(f"@greeter {label}", force=True))
    world.note("said", label)


def start(engine, world, order, do=directly):
    do(lambda: engine.start(purchase(order), id=order))
    world.note("started", order)


def attend(engine, square, world, do=directly):
    """Do what the runs wait for people to do, and catch what has been said."""
    for run in engine.runs(status=Status.SUSPENDED):
        if run.reason == "crash_loop":  # The engine suspects the run of killing its workers.
            do(engine.handle(run.id).resume)
        elif run.reason == "signal":
            do(lambda run=run: engine.signal(run.id, "stocked"))
    ops = square.participant("ops")
    for question in engine.questions():
        for asked in square.history(from_="shop", fixed=question.prompt, limit=1):
            do(lambda asked=asked: ops.express("yes", reply=asked.id, force=True))
            world.note("answered", asked.id)
    for activity in do(ops.catch).activities:
        world.note("caught", activity.id)


def finish(engine, square, world, do=directly):
    """Attend until every run has ended and every note is greeted. Return how many steps were in doubt."""
    doubts, deadline = 0, time.monotonic() + PATIENCE
    while (runs := unfinished(engine)) or _ungreeted(square):
        assert time.monotonic() < deadline, f"the work does not finish: {runs}"
        for run in runs:
            if run.status is Status.IN_DOUBT:
                _settle(engine, world, run, do)
                doubts += 1
        attend(engine, square, world, do)
        time.sleep(0.005)
    return doubts


def play(journal, world, do=directly):
    """Do the whole workload, or the rest of it. Each call that writes goes through `do`."""
    square = do(lambda: set_up_square(journal))
    with do(lambda: worker(journal, world)) as engine:
        start(engine, world, "order-1", do)
        if not square.history(fixed="hello-1"):
            speak(square, world, "hello-1", do)
        return finish(engine, square, world, do)


def audit(journal, world):
    """Return each promise that a journal whose work has finished does not keep."""
    broken = [str(problem) for problem in verify(journal, projections=PROJECTIONS).problems]
    with Engine(journal, worker=False) as engine:
        orders = {run.id: run.status for run in engine.runs(flow=purchase, limit=_EVERYTHING)}
    broken += [f"{order} is {status}" for order, status in orders.items() if status is not Status.COMPLETED]
    broken += [f"{order} is lost" for order, _, _ in world.notes("started") if order not in orders]
    return [*broken, *_audit_steps(journal, world, orders), *_audit_says(Square.open(journal), world, orders)]


def _audit_steps(journal, world, orders):
    settled = {}
    for record in journal.events(types=[StepCompleted]):
        settled.setdefault(bytes(record.event.value).decode().strip('"'), record.position)
    ran = world.notes("ran")
    for label, position, key in ran:
        if position >= settled.get(label, position + 1):
            yield f"{label} ran again after it had settled"
        if label.endswith("/charge") and key != f"key-of-{label.partition('/')[0]}":
            yield f"{label} ran under the key {key}"
    times = Counter(label for label, _, _ in ran)
    booked = Counter(record.event.order for record in journal.events(types=[Booked]))
    for order in orders:
        for name in ("a", "b", "wrap", "label", "extra", "refund", "charge"):
            if not times[f"{order}/{name}"]:
                yield f"{order}/{name} never ran"
        for what, count in (("wired", times[f"{order}/wire"]), ("booked", booked[order])):
            if count != 1:
                yield f"{order} was {what} {count} times"


def _audit_says(square, world, orders):
    spoken = says(square)
    # Two speakers may both answer, and then the flow tells the second that it is late.
    bodies = Counter(say.body.partition("?")[0] for say in spoken if say.actor == "guest" or not say.reply)
    bodies.update(say.body for say in spoken if say.actor == "greeter")
    due = [f"@greeter {label}" for label, _, _ in world.notes("said")]
    due += [f"greeted {say.id}" for say in spoken if say.actor == "guest"]
    due += [f"{what} {order}" for order in orders for what in ("Approve", "shipped")]
    yield from (f"{body!r} is lost" for body in due if not bodies[body])
    yield from (f"{body!r} was said {count} times" for body, count in bodies.items() if count > 1)
    answered = {say.reply for say in spoken if say.actor == "ops"}
    yield from (f"the answer to {id} is lost" for id, _, _ in world.notes("answered") if id not in answered)
    caught = Counter(id for id, _, _ in world.notes("caught"))
    yield from (f"{id} was caught {count} times" for id, count in caught.items() if count > 1)


def _ungreeted(square):
    actors = Counter(say.actor for say in says(square))
    return actors["guest"] > actors["greeter"]


def _settle(engine, world, run, do):
    """Do as a person would: read why the run waits, and ask the bank."""
    with engine.journal.read() as tx:
        assert re.match("wire .*in doubt", why_waiting(tx, run))
    label = f"{run.id}/wire"
    happened = any(noted == label for noted, _, _ in world.notes("ran"))
    do(lambda: engine.handle(run.id).settle("wire", **{"value": label} if happened else {"rerun": True}))
