"""SIGKILL: two workers and two speakers share a journal, and one of them is killed again and again.

The speakers open and close the journal for each thing that they do, as commands would.

Victims are forked, so that their lives are spent on work and not on imports. So call this only in a
process without threads.
"""

import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from itertools import count

from flowkit import Engine, Status
from flowkit.runs.views import why_waiting
from journal import Journal
from projections.flows.events import RunParked
from square import Square
from tools.evidence.workload import (
    World,
    attend,
    audit,
    finish,
    set_up_square,
    speak,
    start,
    unfinished,
    worker,
)
from tools.harness.processes import eventually

_AT_ONCE = 4
"""The speakers add work only while fewer runs than this are under way."""


def kill_repeatedly(folder, *, kills, seed, url=None):
    """Return what happened, counted by kind, and the promises that were broken."""
    chance, path, notes = random.Random(seed), url or folder / "shop.journal", folder / "world"
    with Journal(path) as journal:
        set_up_square(journal)
    notes.touch()
    counts, lives = Counter(), count()
    alive = {_fork(role, path, notes, next(lives)): role for role in (_work, _work, _speak, _speak)}
    try:
        for _ in range(kills):
            # Paced by the work and not by the clock, so that a slow machine tests as much as a fast one.
            goal = notes.stat().st_size + chance.randrange(1, 200)
            eventually(lambda goal=goal: notes.stat().st_size >= goal)
            time.sleep(chance.choice([0, chance.random() * 0.01]))
            latest = int(notes.read_text().splitlines()[-1].split()[0])
            victim = latest if latest in alive and chance.random() < 0.5 else chance.choice(list(alive))
            role = alive.pop(victim)
            _kill(victim)
            counts["workers killed" if role is _work else "speakers killed"] += 1
            alive[_fork(role, path, notes, next(lives))] = role
    except AssertionError as stall:
        with Engine(path, worker=False) as engine, engine.journal.read() as tx:
            for run in unfinished(engine):
                stall.add_note(f"{run.id} is {run.status}: {run.owner or why_waiting(tx, run)}")
        raise
    finally:
        for victim in alive:
            os.kill(victim, signal.SIGKILL)
            os.waitpid(victim, 0)

    with Journal(path) as journal:
        world = World(notes, journal)
        with worker(journal, world) as engine:
            counts["steps left in doubt"] = finish(engine, Square.open(journal), world)
        ran = [label for label, _, _ in world.notes("ran")]
        counts["steps"], counts["unsettled steps run again"] = len(set(ran)), len(ran) - len(set(ran))
        counts["says acknowledged"] = len(world.notes("said"))
        reasons = Counter(record.event.reason for record in journal.events(types=[RunParked]))
        counts["runs taken over"], counts["crash loops resumed"] = reasons["orphaned"], reasons["crash_loop"]
        return counts, audit(journal, world)


def _work(path, notes, life):
    with Journal(path) as journal:
        worker(journal, World(notes, journal)).serve()


def _speak(path, notes, life):
    for turn in count():
        with Journal(path) as journal, Engine(journal, worker=False) as engine:
            square, world = Square.open(journal), World(notes, journal)
            if sum(run.status is not Status.IN_DOUBT for run in unfinished(engine)) < _AT_ONCE:
                start(engine, world, f"order-{life}-{turn}")
                speak(square, world, f"hello-{life}-{turn}")
            attend(engine, square, world)
        time.sleep(0.005)


def _fork(role, path, notes, life):
    if child := os.fork():
        return child
    try:
        signal.alarm(600)  # Nobody outlives a supervisor that was itself killed.
        role(path, notes, life)
    finally:
        traceback.print_exc(file=sys.stderr)
        os._exit(1)


def _kill(victim):
    os.kill(victim, signal.SIGKILL)
    assert os.waitpid(victim, 0)[1] == signal.SIGKILL, "the process had already died of something else"
