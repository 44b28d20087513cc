"""Run made-up programs under crashes, cancels and deadlines, and check how each ends."""

import asyncio
import logging
import random
from collections import Counter

import msgspec

from flowkit.runs import inbox
from flowkit.testing import TestEngine
from projections.flows import events as e
from projections.flows import runs
from tools.evidence import programs
from tools.evidence.programs import Seen

_HUNG_SECONDS = 20


def faults_of(seed, warm_runs=0):
    """Run the program with this seed, and return the rules that it broke."""
    chance = random.Random(seed)
    only_waits = chance.random() < 0.35
    part = programs.make_up(chance, only_waits=only_waits)
    Seen.inside = Seen.most_inside = Seen.starts = 0
    engine = TestEngine(
        flows=[programs.program, programs.unbook, *programs.ACTIONS.values()],
        fakes={each: each.fn for each in programs.BOOKINGS},
        hang_after=0.25,
        warm_runs=warm_runs,
        crash_at=chance.choice([None, chance.randint(2, 12)]),
    ).__enter__()
    logging.disable(logging.ERROR)
    try:
        faults = asyncio.run(asyncio.wait_for(_play(engine, part, chance, only_waits), _HUNG_SECONDS))
    except TimeoutError:
        return ["it hangs"]  # Closing would hang too.
    finally:
        logging.disable(logging.NOTSET)
    engine.close()
    return faults


async def _play(engine, part, chance, only_waits):
    ending = "none" if only_waits else chance.choice(["none", "cancel", "deadline", "failure"])
    part = ["then", -1, part, ["fail", -2, 0]] if ending == "failure" else part
    deadline = chance.randint(1, 150) if ending == "deadline" else None
    handle = await engine.astart(programs.program_and_leftovers(part), id="run", deadline=deadline)
    sent, faults = [], []
    for number in range(chance.randint(1, 6)):
        if chance.random() < 0.7:
            had_crashed = engine.crashed  # A heartbeat may be the commit that crashes.
            await engine.aadvance(chance.choice([0, 0, 10, 40]))
            position = _position(engine)
            await engine.asettle()
            faults += (
                ["an idle run wrote"]
                if _position(engine) != position and engine.crashed == had_crashed
                else []
            )
        with engine.journal.write() as tx:  # A run may end at any moment, and then takes nothing.
            sent += _tell(tx, chance, number)
    if ending == "cancel":
        await handle.acancel()
    await engine.aadvance(100_000)
    while doubts := [
        (run.id, step.name)
        for run in engine.runs(status="in_doubt")
        for step in engine.handle(run.id).steps()
        if step.record.is_in_doubt
    ]:
        await engine.handle(doubts[0][0]).asettle(doubts[0][1], rerun=True)
        await engine.aadvance(100_000)

    unended = [run.id for run in engine.runs() if not run.status.ended]
    faults += [f"{id} has not ended: {engine.handle(id).info().reason}" for id in unended]
    faults += ["it spins"] if programs.has_spun() else []
    faults += ["a limit was passed"] if Seen.most_inside > programs.SLOTS else []
    if handle.status() == "completed":
        got = await handle
        is_right = sorted(got) == sent if only_waits else len(set(got)) == len(got)
        faults += [] if is_right else [f"{sent} were sent, and {got} arrived"]
    elif not unended:
        faults += ["a program that only waits has failed"] if only_waits else _undo_faults(engine)
    return faults


def _position(engine):
    with engine.journal.read() as tx:
        return tx.position


def _tell(tx, chance, number):
    """Send a message or a signal, and return the messages that were accepted."""
    is_message = chance.random() < 0.75
    if runs.find(tx, "run").status.ended:
        return []
    if is_message:
        inbox.send(tx, "run", e.MessageSent("m", inbox.stored(number, "a message")))
    else:
        inbox.signal(tx, "run", e.Signalled(f"s{number % 3}", inbox.stored(None, "a signal")))
    return [number] if is_message else []


def _undo_faults(engine):
    results = (
        msgspec.json.decode(each.event.value) for each in engine.journal.events(types=[e.StepCompleted])
    )
    texts = Counter(result for result in results if isinstance(result, str))
    return [
        f"{text} {count} times, and undone {texts[f'un{text}']} times"
        for text, count in texts.items()
        if text.startswith("booked") and (count, texts[f"un{text}"]) != (1, 1)
    ]
