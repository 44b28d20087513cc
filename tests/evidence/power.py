"""Power cuts: do some work on a `Disk`, then recover every image that it took."""

import threading
from dataclasses import dataclass, field

from journal import Journal, JournalError
from projections import verify
from square import Square, SquareError
from square.doctor import doctor
from square.legacy import export, migrate
from tests.bank import envelopes
from tests.evidence.workload import PROJECTIONS, Later, World, audit, play
from tests.faults import Disk
from tests.square.test_migration import write_v1


@dataclass
class Tally:
    """How many faults were tried, and what went wrong in each that broke a promise."""

    faults: int = 0
    broken: list[str] = field(default_factory=list)
    in_doubt: int = 0

    def judge(self, check):
        """Count one fault. `check` yields the promises that it broke."""
        self.faults += 1
        try:
            found = list(check)
        except (JournalError, SquareError) as error:
            found = [repr(error)]
        if found:
            self.broken.append(f"fault {self.faults}: {found[0]}")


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
        with Journal(path, clock=Later(), durability="normal") as journal:
            world, log = World(path.with_name("world"), journal), envelopes(journal)
            if len(log) < world.furthest():
                yield f"the log had reached {world.furthest()}, and ends at {len(log)}"
            elif log != whole[: len(log)] or not _ends_a_commit(whole, len(log)):
                yield "the log is not a run of whole commits"
            elif finishes:
                tally.in_doubt += play(journal, world)
                yield from audit(journal, world)
            else:
                yield from verify(journal, PROJECTIONS).problems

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


def _contents(path):
    with Journal(path, mode="read") as journal:
        return [(envelope.type, envelope.data) for envelope in envelopes(journal)]


def _ends_a_commit(log, length):
    return length in (0, len(log)) or log[length].transaction != log[length - 1].transaction
