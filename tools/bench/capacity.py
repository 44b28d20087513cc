"""Three hundred independent processes on one square: idle, then a bell, then simultaneous catches.

    python tools/bench/capacity.py [--workers 300] [--idle SECONDS]

Each process waits as a plugin's receiver, and again as `square catch --idle`, in a session of its own
on one shared host ledger. With waking off, the sender rings nobody, as if it had died just after its
commit. The result is a Markdown table. An incomplete worker or a missed target ends it with an error.
"""

import argparse
import itertools
import json
import os
import platform
import resource
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from journal import Journal, WriteTransaction
from projections import square as facts
from projections.square.model import Act
from square import Square
from square.application import Application
from square.delivery.ledger import Ledger
from square.delivery.ownership import SessionNames
from square.delivery.session import Session

HISTORIES = (1_800, 18_000)
WAITERS = ("receiver", "catch")
SLOWEST_SECONDS = {True: 1.0, False: 3.5}
MOST_IDLE_PERCENT = 0.05
PATIENCE_SECONDS = 20
BELLS = ("The first bell.", "The second bell.")


class Row(NamedTuple):
    waiter: str
    history: int
    waking: bool
    idle_percent: list[float]
    bell_cpu_ms: list[float]
    bell_seconds: list[float]
    catch_seconds: list[float]


class Crowd:
    """The workers, which all take each step together."""

    def __init__(self, workers: dict[str, subprocess.Popen[bytes]]) -> None:
        self.names = list(workers)
        self._workers = workers

    def tell(self, *order: object) -> None:
        for worker in self._workers.values():
            assert worker.stdin is not None
            worker.stdin.write(json.dumps(order).encode() + b"\n")

    def hear(self, step: str, seconds: float = PATIENCE_SECONDS) -> list[Any]:
        """Return every worker's answer, or exit with the names of those that gave none."""
        answers, deadline = {}, time.monotonic() + seconds
        for name, worker in self._workers.items():
            assert worker.stdout is not None
            poll = select.poll()
            poll.register(worker.stdout, select.POLLIN)
            if poll.poll(max(0, deadline - time.monotonic()) * 1000) and (line := worker.stdout.read(4096)):
                answers[name] = json.loads(line)
        if missing := [name for name in self.names if name not in answers]:
            sys.exit(f"FAILED: {len(missing)} of {len(self.names)} did not complete {step}: {missing[:10]}")
        return list(answers.values())


@contextmanager
def crowd_of(size: int, home: str) -> Iterator[Crowd]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * size + 256, most_files))
    with ExitStack() as stack:
        workers = {}
        for name in (f"agent-{number}" for number in range(size)):
            argv = [sys.executable, str(Path(__file__).with_name("capacity_worker.py")), name]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            workers[name] = stack.enter_context(subprocess.Popen(argv, env={"HOME": home}, **pipes))
        for worker in workers.values():  # All are killed before any is waited for.
            stack.callback(worker.kill)
        crowd = Crowd(workers)
        crowd.hear("starting", PATIENCE_SECONDS + size)
        yield crowd


def await_readiness(journal: Journal, waiter: str, size: int) -> None:
    """Wait until every worker has its claim or its lease. Were they to poll, they would starve each other."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with journal.read() as tx:
            ready = len(
                tx.leases("host.presentation").all() if waiter == "receiver" else facts.all_leases(tx)
            )
        if ready == size:
            return
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: only {ready} of {size} began to wait")
        time.sleep(0.1)


def measure(crowd: Crowd, folder: Path, waiter: str, history: int, waking: bool, idle: float) -> Row:
    location, ledger_path = folder / "crowd.square", folder / "host.journal"
    with Square.build(location, "A crowd.") as square, Ledger(ledger_path) as ledger:
        first, second = square.join("first"), square.join("second")
        for name in crowd.names:
            Application(square, name, SessionNames(ledger, Session(name, "pi"), square.journal)).join()
        with square.journal.write() as tx:
            for number in range(history):
                facts.land(tx, Act("say", "first", tx.now, body=f"Unrelated {number}.", mentions=()))

        crowd.tell("wait", waiter, str(location), str(ledger_path))
        crowd.hear("opening the square")
        await_readiness(ledger.journal if waiter == "receiver" else square.journal, waiter, len(crowd.names))
        crowd.tell("idle", idle)
        idle_percent = crowd.hear("idling", idle + PATIENCE_SECONDS)

        crowd.tell("report", BELLS[0])
        time.sleep(0.5)  # Lets the workers fall asleep again.
        with nullcontext() if waking else mock.patch.object(WriteTransaction, "ring"):
            sent = time.monotonic()
            first.express(BELLS[0], bell=True)
        heard = crowd.hear("hearing the bell")
        crowd.tell("stop")
        cpu_ms = crowd.hear("stopping")

        second.express(BELLS[1], bell=True, force=True)
        start = time.monotonic() + 0.5
        crowd.tell("catch", start, BELLS[1])
        caught = crowd.hear("catching")
        crowd.tell("close")
        crowd.hear("closing")

        if unseen := [
            one.name for one in square.participants() if one.name in crowd.names and one.pending_mention_count
        ]:
            sys.exit(f"FAILED: {len(unseen)} have no receipt for a bell: {unseen[:10]}")
    return Row(
        waiter,
        history,
        waking,
        idle_percent,
        cpu_ms,
        [at - sent for at in heard],
        [at - start for at in caught],
    )


def spread(seconds: list[float]) -> str:
    in_order = sorted(seconds)
    return " / ".join(f"{in_order[int(share * (len(in_order) - 1))]:.2f}" for share in (0.5, 0.95, 1))


def misses(row: Row) -> Iterator[str]:
    case = f"{row.waiter}, {row.history:,} activities, waking {'on' if row.waking else 'off'}"
    if (slowest := max(row.bell_seconds)) > SLOWEST_SECONDS[row.waking]:
        yield f"{case}: the last had the bell after {slowest:.2f} s, not {SLOWEST_SECONDS[row.waking]} s"
    if (idle := statistics.mean(row.idle_percent)) > MOST_IDLE_PERCENT:
        yield f"{case}: each idled at {idle:.3f}% of a core, not {MOST_IDLE_PERCENT}%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=300)
    parser.add_argument("--idle", type=float, default=10, help="seconds over which idle CPU is measured")
    options = parser.parse_args()
    print(
        f"{options.workers} processes, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f} at the start.\n\n"
        "| Waiter | Unrelated activities | Waking | Complete | Idle CPU each, % of a core: mean / most "
        "| CPU each for the bell, ms "
        "| Holding the bell's text, s: median / p95 / last | Simultaneous catches, s: median / p95 / last |\n"
        "|---|---|---|---|---|---|---|---|"
    )
    missed: list[str] = []
    with tempfile.TemporaryDirectory() as home, crowd_of(options.workers, home) as crowd:
        for waiter, history, waking in itertools.product(WAITERS, HISTORIES, (True, False)):
            row = measure(crowd, Path(tempfile.mkdtemp(dir=home)), waiter, history, waking, options.idle)
            print(
                f"| {waiter} | {history:,} | {'on' if waking else 'off'} | {len(row.catch_seconds)} "
                f"| {statistics.mean(row.idle_percent):.3f} / {max(row.idle_percent):.3f} "
                f"| {statistics.mean(row.bell_cpu_ms):.1f} "
                f"| {spread(row.bell_seconds)} | {spread(row.catch_seconds)} |",
                flush=True,
            )
            missed += misses(row)
    if missed:
        sys.exit("\n".join(f"MISSED: {miss}" for miss in missed))


if __name__ == "__main__":
    main()
