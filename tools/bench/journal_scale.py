"""Time and peak memory of each operation on a journal of finished runs, each in a process of its own.

python tools/bench/journal_scale.py [EVENTS]
"""

import os
import signal
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from flowkit import Engine, Node, action, each, flow
from flowkit.runs.pruning import prune
from journal import Journal, ManualClock
from journal.transfer import export_log
from projections import rebuild, replay, verify
from projections.flows import PROJECTION

EVENTS = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
RUNS_PER_COMMIT = 50
DAY = 86_400_000

clock = ManualClock()


@action
def square(number: int) -> int:
    return number * number


@flow
def squares() -> Node[list[int]]:
    return each(list(range(8)), square)


def fill(journal):
    """Store one real run again and again. Every other commit is old, so a prune leaves gaps."""
    with Engine(":memory:") as engine:
        engine.run(squares())
        events = [record.event for record in engine.journal.events()]
    for commit in range(EVENTS // len(events) // RUNS_PER_COMMIT):
        clock.set(commit % 2 * DAY)
        with journal.write() as tx:
            for run in range(RUNS_PER_COMMIT):
                tx.append(f"run/{commit}-{run}", *events)
    print(f"{tx.position:,} events in {tx.position // len(events):,} runs", flush=True)


def killed_rebuild(journal):
    """The doctor, who comes next, must find the tables as they were."""

    def die_halfway(stage, done, total):
        if stage.startswith("building") and done > total // 2:
            os.kill(os.getpid(), signal.SIGKILL)

    rebuild(journal, progress=die_halfway)


def doctor(journal):
    report = verify(journal)
    assert (report.clean, report.checked) == (True, ["flows"])


def replay_all(journal):
    with Journal("copy", projections=[PROJECTION]) as target:
        replay(journal, target)
    Path("copy").unlink()


def export(journal):
    with Path(os.devnull).open("wb") as file:
        export_log(journal, file)


def prune_half(journal):
    clock.set(DAY)
    size, pruned = Path("log").stat().st_size, prune(journal, before=timedelta(hours=1))
    print(
        f"{pruned.events:,} events pruned, {size >> 20} MB to {Path('log').stat().st_size >> 20}", flush=True
    )


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for work in (fill, killed_rebuild, doctor, replay_all, export, prune_half):
        began = time.monotonic()
        if (child := os.fork()) == 0:
            try:
                with Journal("log", projections=[PROJECTION], clock=clock) as opened:
                    work(opened)
                os._exit(0)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        _, status, usage = os.wait4(child, 0)
        assert status == (signal.SIGKILL if work is killed_rebuild else 0)
        megabytes = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        times = f"{time.monotonic() - began:6.1f} s, {usage.ru_utime + usage.ru_stime:6.1f} s of CPU"
        print(f"{work.__name__:>14} {times}, {megabytes:4} MB", flush=True)
