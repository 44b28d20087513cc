"""Run made-up crowds of runs under made-up limits, with crashes, cancels, deadlines and retries.

The limits are judged by what the actions saw and by when runs began and ended, and never by the slots.
"""

import asyncio
import json
import logging
import random
from collections import Counter, defaultdict
from contextlib import suppress

from flowkit import Limit, Node, Refused, RetryPolicy, action, each, flow, race, sleep, step
from flowkit.testing import TestEngine
from projections import verify
from projections.flows import PROJECTION
from projections.flows import events as e

_HUNG_SECONDS = 60
_LONG_ENOUGH = 1_000_000
_KEYS = (None, lambda customer, part: customer, lambda customer, part: customer % 2)
_LEAVES = ("work", "work", "flaky", "waits", "fan_out", "race", "sleep", "fail", "undone")


def line_faults(seed, warm_runs=0):
    """Run the crowd with this seed, and return the rules that it broke."""
    chance = random.Random(seed)
    program = _Program(chance)
    engine = program.engine = TestEngine(
        flows=[*program.flows, program.work],
        crash_at=chance.choice([None, chance.randint(2, 60)]),
        warm_runs=warm_runs,
        max_runs=chance.choice([1, 3, 1000]),
    ).__enter__()
    logging.disable(logging.ERROR)
    try:
        asyncio.run(asyncio.wait_for(_play(engine, program, chance), _HUNG_SECONDS))
    except TimeoutError:
        return ["it hangs"]  # Closing would hang too.
    finally:
        logging.disable(logging.NOTSET)
    faults = [
        f"{run.id} has not ended: {run.reason}" for run in engine.runs(limit=9999) if not run.status.ended
    ]
    faults += program.seen.faults + _faults_of_runs(engine, program)
    faults += map(str, verify(engine.journal, projections=[PROJECTION]).problems)
    engine.close()
    return faults


def _make_up_limits(chance):
    limits = {
        "concurrency": Limit(chance.randint(1, 3), key=chance.choice(_KEYS)),
        "rate": Limit(chance.randint(1, 4), per=chance.choice([10, 100]), key=chance.choice(_KEYS)),
    }
    return {name: limit for name, limit in limits.items() if chance.random() < 0.65}


def _make_up_part(chance, depth=2):
    if depth == 0 or chance.random() < 0.3:
        return [chance.choice(_LEAVES), chance.randint(1, 150)]
    kind = chance.choice(["then", "child", "child", "detached"])
    if kind == "then":
        return [kind, _make_up_part(chance, depth - 1), _make_up_part(chance, depth - 1)]
    return [kind, chance.randrange(2), chance.randrange(3), _make_up_part(chance, depth - 1)]


class _Watch:
    """Is told of each start and each end under some limits."""

    def __init__(self, what, limits):
        self.faults = []
        self._what, self._limits = what, limits
        self._inside, self._starts = Counter(), defaultdict(list)

    def start(self, customer, at):
        if limit := self._limits.get("rate"):
            starts = self._starts[_key(limit, customer)]
            starts.append(at)
            starts.sort()
            if any(b - a < limit.per * 1000 for a, b in zip(starts, starts[limit.count :], strict=False)):
                self.faults.append(f"{self._what} passed its rate")

    def enter(self, customer, change=1):
        if limit := self._limits.get("concurrency"):
            self._inside[_key(limit, customer)] += change
            if self._inside[_key(limit, customer)] > limit.count:
                self.faults.append(f"{self._what} passed its concurrency")


def _key(limit, customer):
    return limit.key and limit.key(customer, None)


class _Program:
    """Two flows and an action, each with limits of its own."""

    def __init__(self, chance):
        self.engine = None
        self.limits = {name: _make_up_limits(chance) for name in ("first", "second", "work")}
        self.seen = seen = _Watch("a step", self.limits["work"])
        begun = set()

        @action(name="work", retry=RetryPolicy(max_attempts=2, initial=20), **self.limits["work"])
        async def work(customer: int, part: list) -> None:
            if (attempt := (step().idempotency_key, step().attempt)) not in begun:
                begun.add(attempt)
                seen.start(customer, self.engine.clock.now())
            seen.enter(customer)
            try:
                for _ in range(part[1] % 20):
                    await asyncio.sleep(0)
            finally:
                seen.enter(customer, -1)
            if part[0] == "waits":
                await sleep(part[1])
            if part[0] == "fail" or (part[0] == "flaky" and step().attempt == 1):
                raise ConnectionError

        def declare(name):
            @flow(name=name, **self.limits[name])
            def body(customer: int, part: list) -> Node[object]:
                if part[0] == "round":
                    return sleep(5).then(body.to(customer, part[1]))
                return sleep(0).then(self._node_of(customer, part))

            return body

        self.work, self.flows = work, [declare("first"), declare("second")]

    def _node_of(self, customer, part):
        match part:
            case ["then", first, second]:
                return self._node_of(customer, first).then(self._node_of(customer, second))
            case ["child" | "detached" as how, which, other, inner]:
                return getattr(self.flows[which], how)(other, inner)
            case ["sleep", seconds]:
                return sleep(seconds)
            case ["race", seconds]:
                return race(self.work(customer, ["waits", 151 - seconds]), sleep(seconds))
            case ["fan_out", _]:
                return each([0, 1, 2], lambda other: self.work(other, part))
            case ["undone", _]:
                return self.work(customer, part).undo(self.work(customer, ["work", 1]))
            case _:
                return self.work(customer, part).priority(part[1] % 3)


async def _play(engine, program, chance):
    handles = []
    for number in range(chance.randint(3, 12)):
        part, customer = _make_up_part(chance), chance.randrange(3)
        if chance.random() < 0.2:
            node = program.work(customer, [chance.choice(["work", "flaky", "waits"]), number + 1])
        else:
            node = chance.choice(program.flows)(customer, ["round", part] if chance.random() < 0.2 else part)
        deadline = chance.choice([None, None, chance.randint(1, 200)])
        handles.append(
            await engine.astart(node, id=f"r{number}", deadline=deadline, priority=chance.randint(-1, 1))
        )
        if chance.random() < 0.5:
            await engine.aadvance(chance.choice([0, 7, 60]))
        if chance.random() < 0.5:
            handle = chance.choice(handles)
            with suppress(Refused):
                await chance.choice([handle.acancel, handle.aretry, handle.aretry, handle.aresume])()
    await engine.aadvance(_LONG_ENOUGH)


def _faults_of_runs(engine, program):
    """A run is under way from its first step, since it was started or retried, until it ends."""
    watches = {name: _Watch("a run", program.limits[name]) for name in ("first", "second")}
    runs, claimed_at, under_way = {}, {}, set()
    for record in engine.journal.events():
        id, event = e.run_of(record.stream), record.event
        if isinstance(event, e.RunStarted) and event.flow in watches:
            runs[id] = watches[event.flow], json.loads(bytes(event.input))["customer"]
        elif id in runs:
            watch, customer = runs[id]
            is_work = isinstance(event, e.StepStarted) and not event.step.startswith(e.UNDO_PREFIX)
            if isinstance(event, e.RunResumed) and event.how == "retry":
                claimed_at.pop(id, None)
            elif isinstance(event, e.RunClaimed):
                claimed_at.setdefault(id, record.at)
            elif is_work and id not in under_way:
                under_way.add(id)
                watch.start(customer, claimed_at[id])
                watch.enter(customer)
            elif isinstance(event, e.ENDINGS) and id in under_way:
                under_way.remove(id)
                watch.enter(customer, -1)
    return [fault for watch in watches.values() for fault in watch.faults]
