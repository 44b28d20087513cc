"""A disk that is full or failing, under one engine that has to go on afterwards."""

from contextlib import contextmanager
from unittest.mock import patch

from journal import Journal
from journal.errors import StorageFailed
from tools.evidence.workload import World, audit, play, set_up_square
from tools.harness.faulty_disk import BROKEN, FULL, Disk, SweptDisk

ADVICE = {FULL: "is full: free some space", BROKEN: "check it and try again"}


class Outage(Disk):
    """Fails from one write on, and is mended once it has failed so many times."""

    def __init__(self, path, *, error, at, lasting=4):
        super().__init__(path, fail_at=at, error=error)
        self._lasting = lasting

    def fails(self, number):
        return self.failures < self._lasting and super().fails(number)


def sweep(folder, error):
    """Fail every write of every commit once. Return the disk, and the promises that were broken."""
    return _work_on(SweptDisk(folder / "shop.journal", error=error), error)


def outage(folder, error, at):
    """Fail from one write on for a while. Return the disk, and the promises that were broken."""
    return _work_on(Outage(folder / "shop.journal", error=error, at=at), error)


def _work_on(disk, error):
    unclear = []

    def insist(call):
        """Call again without looking, so that a failed call that had left anything behind is doubled."""
        while True:
            try:
                return call()
            except StorageFailed as failure:
                if ADVICE[error] not in str(failure):
                    unclear.append(f"no advice in: {failure}")

    with Journal(disk.path, durability="normal") as journal:
        set_up_square(journal)
    with disk, _without_pauses(), Journal(disk.store()) as journal:
        world = World(disk.path.with_name("world"), journal)
        play(journal, world, insist)
        disk.repair()
        return disk, unclear + audit(journal, world)


@contextmanager
def _without_pauses():
    """An engine rests for half a second after a failure, and here there are hundreds."""
    with (
        patch("flowkit.engine.execution.writer._RETRY_SECONDS", 0),
        patch("flowkit.engine.worker.worker._AFTER_TROUBLE_SECONDS", 0),
    ):
        yield
