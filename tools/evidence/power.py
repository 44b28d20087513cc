"""Power cuts: do some work on a `Disk`, then recover every image that it took."""

import threading
from unittest.mock import patch

from flowkit import Engine, RunNotFound
from flowkit.runs.pruning import prune
from journal import Journal
from projections import verify
from square import Square
from square.legacy import export, migrate
from square.reading.doctor import doctor
from tools.evidence.workload import (
    PROJECTIONS,
    LaterClock,
    World,
    audit,
    finish,
    play,
    purchase,
    says,
    set_up_square,
    start,
    worker,
)
from tools.harness.bank import envelopes
from tools.harness.faulty_disk import Disk
from tools.harness.old_squares import write_v1


def cut_the_workload(folder, tally, *, seed, syncs=True, finish_every=1):
    """Every image is checked, and the work is finished on one in `finish_every`."""
    notes, in_turn = folder / "world", threading.Lock()

    def acknowledge():
        with in_turn:
            disk.acknowledge(notes.read_text())

    with Disk(folder / "shop.journal", seed=seed, syncs=syncs) as disk, Journal(disk.store()) as journal:
        play(journal, World(notes, journal, acknowledge))
        whole = envelopes(journal)

    def recover(cut, finishes):
        path = cut.restore(folder)
        path.with_name("world").write_text(cut.acknowledged or "")
        with Journal(path, clock=LaterClock(), durability="normal") as journal:
            world, log = World(path.with_name("world"), journal), envelopes(journal)
            if len(log) < world.furthest():
                yield f"the log had reached {world.furthest()}, and ends at {len(log)}"
            elif log != whole[: len(log)] or not _ends_a_commit(whole, len(log)):
                yield "the log is not a run of whole commits"
            elif finishes:
                tally.seen["steps left in doubt"] += play(journal, world)
                yield from audit(journal, world)
            else:
                yield from verify(journal, projections=PROJECTIONS).problems

    for number, cut in enumerate(disk.cuts):
        tally.judge(recover(cut, (number + seed) % finish_every == finish_every - 1))


def cut_a_migration(folder, tally, *, seed, syncs=True, version=2):
    path = folder / "old.square"
    if version == 1:
        write_v1(path)
    else:
        with Square.in_memory("An old square.") as square:
            rei, aoi = square.join("rei"), square.join("aoi")
            for number in range(8):
                rei.express(f"@aoi {str(number) * 2000}")
            aoi.catch(limit=3)
            export(square, path)
    with Disk(path, seed=seed, syncs=syncs, by_default=True) as disk:
        migrate(path)
        disk.acknowledge(True)
    right = _contents(path)

    def recover(cut):
        restored = cut.restore(folder)
        if migrate(restored) is not None and cut.acknowledged:
            yield "a migration that had been acknowledged was undone"
        if _contents(restored) != right:
            yield "the square has changed"
        yield from doctor(restored).problems

    for cut in disk.cuts:
        tally.judge(recover(cut))


def cut_a_prune(folder, tally, *, seed, syncs=True):
    """Prune two finished orders, a commit each, from around one that is open, and compact the file."""
    path, archive = folder / "shop.journal", folder / "archive.journal"
    with Journal(path, durability="normal") as journal:
        square, world = set_up_square(journal), World(folder / "world", journal)
        with worker(journal, world) as engine:
            for order in ("old-1", "old-2"):
                start(engine, world, order)
            finish(engine, square, world)
        with Engine(journal, worker=False) as engine:
            start(engine, world, "open")
        before, spoken = _streams(journal), says(square)
    with (
        Disk(path, seed=seed, syncs=syncs) as disk,
        Journal(disk.store()) as journal,
        patch("flowkit.runs.pruning.RUNS_PER_COMMIT", 2),
    ):
        assert prune(journal, before=0, archive=archive).runs == 4
        disk.acknowledge(True)
    with Journal(archive, mode="read") as journal:
        archived = _streams(journal)

    def recover(cut):
        with Journal(cut.restore(folder), durability="normal") as journal:
            yield from verify(journal, projections=PROJECTIONS).problems
            after = _streams(journal)
            for stream, events in before.items():
                if after.get(stream, archived.get(stream)) != events:
                    yield f"{stream} is neither whole nor archived"
            left = prune(journal, before=0, compact=False).runs
            tally.seen[f"images with {left} runs left to prune"] += 1
            if left not in ((0,) if cut.acknowledged else (0, 2, 4)):
                yield f"{left} runs were left to prune"
            if says(Square.open(journal)) != spoken:
                yield "the conversation has changed"
            with Engine(journal, worker=False) as engine:
                if [run.id for run in engine.runs()] != ["open"] or not _is_reserved(engine, "old-1"):
                    yield "the wrong runs are left"

    for cut in disk.cuts:
        tally.judge(recover(cut))


def _is_reserved(engine, order):
    try:
        engine.start(purchase(order), id=order)
    except RunNotFound:
        return True
    return False


def _streams(journal):
    streams = {}
    for envelope in envelopes(journal):
        streams.setdefault(envelope.stream, []).append((envelope.version, envelope.type, envelope.data))
    return streams


def _contents(path):
    with Journal(path, mode="read") as journal:
        return [(envelope.type, envelope.data) for envelope in envelopes(journal)]


def _ends_a_commit(log, length):
    return length in (0, len(log)) or log[length].transaction != log[length - 1].transaction
