"""A journal with a run parked on each kind of wait, which every later version must open and finish.

The stored runs are these flows, by identity. Once a version has been released, leave both the flows and
its files as they are, and pin a new format beside them.
"""

import asyncio
import os
import traceback
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from flowkit import (
    Checked,
    Deferred,
    Engine,
    ExternalJob,
    Node,
    Poll,
    Queue,
    RetryPolicy,
    Status,
    action,
    ask,
    ask_json,
    confirm,
    done,
    each,
    fail,
    flow,
    park,
    race,
    receive,
    select,
    sleep,
    step,
    wait_for,
)
from flowkit.runs.pruning import prune
from flowkit.waits.external_job import Exited, Running
from journal import Journal, ManualClock
from journal.core.store import FORMAT
from journal.transfer import export_log
from projections import backup
from square import Activity, Square
from square.flows import ask_in_square, say
from tools.harness.processes import ROOT, eventually

JOURNAL = ROOT / "tests/compat/pinned" / f"format-{FORMAT}.sqlite"
EXPORT = JOURNAL.with_suffix(".jsonl")

WRITTEN_AT = 1_767_225_600_000
HOUR = timedelta(hours=1)


class Times:
    """Whether the outside world answers yet, and what has been asked of it."""

    def __init__(self, *, good):
        self.good = good
        self.echoed = []


async def _when_times_are_good(result):
    if not step().resource(Times).good:
        await asyncio.Event().wait()
    return result


@action
def echo(text: str) -> str:
    step().resource(Times).echoed.append(text)
    return text


@action(cache=True)
def remembered(text: str) -> str:
    return echo.fn(text)


@action(retry=RetryPolicy(initial=HOUR, max_delay=HOUR))
def flaky() -> int:
    if not step().resource(Times).good:
        raise ConnectionError("no answer")
    return step().attempt


@action(tier="irreversible")
async def wire() -> str:
    return await _when_times_are_good("wired")


@action(concurrency=1)
async def narrow(who: str) -> str:
    return await _when_times_are_good(who)


@action(rate=(1, HOUR))
def scarce(who: str) -> str:
    return who


@action
def check() -> Checked[str]:
    return Checked(step().resource(Times).good, "ready")


@action
async def agent() -> str:
    return await echo("thought ") + await ask("And then?")


callback = Deferred("callback", str)
renders = Queue("renders", str, str)
readiness = Poll("readiness", check, interval=HOUR, max_attempts=5)
build = ExternalJob(
    "build", payload=str, handle=str, success=str, probe_every=HOUR, probe_max=HOUR, timeout=100_000 * HOUR
)
BUILDER = build.implement(
    start=lambda payload, key: echo.fn(f"job for {payload}"),
    status=lambda handle, key: Exited(0) if step().resource(Times).good else Running(),
    collect=lambda handle, key, exited: handle,
    cancel=lambda handle, key: None,
)


@flow
def inner() -> Node[str]:
    return wait_for("go", str)


WAITS = {
    "timer": lambda: sleep(HOUR),
    "moment": lambda: sleep(until=datetime(2026, 1, 1, 2, tzinfo=UTC)),
    "backoff": flaky,
    "ask": lambda: ask("Which name?"),
    "confirm": lambda: confirm("Go on?").branch(lambda yes: yes, then=echo("yes"), otherwise=done("no")),
    "select": lambda: select("Which colour?", ["red", "blue"]),
    "json": lambda: ask_json("How many?", list[int]),
    "nested": agent,
    "signal": lambda: each(["x", "y"], echo).then(wait_for("go", str)),
    "message": lambda: receive("inbox", str).then(receive("inbox", str)),
    "deferred": callback.wait,
    "race": lambda: race(wait_for("go", str), wait_for("never", str)),
    "park": lambda: park("an inspection"),
    "child": inner.child,
    "queue": lambda: renders.process("scene"),
    "poll": readiness,
    "job": lambda: build("docs"),
    "undo": lambda: (
        echo("held").undo(lambda _: echo("undone")).then(wait_for("go")).then(fail(KeyError("k")))
    ),
    "square": lambda: ask_in_square("release", ask("Which version?"), to=["ops"]),
    "rate": lambda: scarce("first").then(scarce("second")),
    "in_doubt": wire,
    "running": lambda: narrow("holder"),
    "concurrency": lambda: narrow("waiter"),
    "held": lambda: say("release", "it is out", to=["ops"]).map(lambda said: said.activity.body),
}


@flow
def waiting(on: str) -> Node[object]:
    return echo(f"before {on}").then(WAITS[on]())


@flow
def greet(activity: Activity) -> Node[str]:
    return echo(activity.body or "")


def worker(journal, times, *handlers, **options):
    flows = [waiting, inner, agent, echo, remembered, flaky, wire, narrow, scarce, readiness, build]
    return Engine(journal, flows=flows, implementations=[*BUILDER, *handlers], resources=[times], **options)


def write():
    """Write the pinned files anew, with nothing in them that tells of this machine."""
    format_tb, system = traceback.format_tb, os.uname()
    with (
        patch("os.uname", lambda: os.uname_result((system[0], "fixture", *system[2:]))),
        patch.dict(globals(), __file__="tools/evidence/parked.py"),  # Each declaration records its file.
        patch("traceback.format_tb", lambda *given: [at.replace(f"{ROOT}/", "") for at in format_tb(*given)]),
        Journal(":memory:", clock=ManualClock(WRITTEN_AT)) as journal,
    ):
        square = Square.build(journal, "We ship 2.0 today.")
        ops, rei, _ = map(square.join, ("ops", "rei", "greeter"))
        rei.listen("ops")
        rei.express("Voilà, \0 and \ufdd0 too.", reply=ops.express("@rei is it ready?").activity.id)
        rei.catch()
        with worker(journal, Times(good=False), grace=0) as engine:
            engine.run(echo("long ago"), id="pruned")
            prune(journal, before=0, compact=False)
            engine.run(remembered("kept"), id="completed")
            engine.schedule("nightly", echo("night"), cron="0 3 * * *")
            _start_and_see_it_run(engine, "in_doubt", "wire")
        with worker(journal, Times(good=False), grace=0) as engine:
            _start_and_see_it_run(engine, "running", "narrow")
            for on in [on for on in WAITS if on not in ("in_doubt", "running", "held")]:
                engine.start(waiting(on), id=on)
            engine.send("message", "inbox", "first", key="1")
            _let_them_park(engine)
            ops.express("@greeter hello", force=True)
            ops.hold("a review")
            engine.start(waiting("held"), id="held")
            _let_them_park(engine)
            # Taken while the worker is alive, it is what a crash leaves.
            JOURNAL.unlink(missing_ok=True)
            backup(journal, JOURNAL)
    with Journal(JOURNAL, mode="read") as pinned, EXPORT.open("wb") as file:
        export_log(pinned, file)


def _start_and_see_it_run(engine, on, name):
    run = engine.start(waiting(on), id=on)
    eventually(lambda: any(step.name == name and step.attempts for step in run.steps()))


def _let_them_park(engine):
    def have_parked():
        busy = [
            run for run in engine.runs() if run.status in (Status.PENDING, Status.RUNNING) or run.due_at == 0
        ]
        return all(run.id == "running" or run.pool for run in busy)

    eventually(have_parked)
