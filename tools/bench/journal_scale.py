"""Time and peak memory of the journal's operations, and a rebuild that is killed halfway.

python tools/bench/journal_scale.py [EVENTS]
"""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from journal import Event, Journal
from journal.transfer import export_log
from projections import Projection, replay, verify

EVENTS = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000


class Counted(Event, tag="bench.counted"):
    pass


def totals(version, die_at=0):
    projection = Projection(
        "totals", version=version, schema="CREATE TABLE totals (k TEXT PRIMARY KEY, n BIGINT)"
    )

    @projection.on(Counted)
    def count(tx, event):
        if tx.record.position == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        sql = "INSERT INTO totals VALUES (?, ?) ON CONFLICT (k) DO UPDATE SET n = totals.n + excluded.n"
        tx.execute(sql, (tx.record.stream, version))

    return projection


def fill(journal):
    for _ in range(EVENTS // 1000):
        with journal.write() as tx:
            for stream in range(1000):
                tx.append(f"s/{stream}", Counted())


def killed_rebuild(journal):
    Journal("log", projections=[totals(2, die_at=EVENTS // 2)])


def doctor(journal):
    report = verify(journal, [totals(1)])
    assert (report.clean, report.checked) == (True, ["totals"])


def rebuild(journal):
    journal.attach(projections=[totals(2)])
    assert verify(journal).clean


def copy(journal):
    with Journal("copy") as target:
        replay(journal, target)


def export(journal):
    with Path("lines").open("wb") as file:
        export_log(journal, file)


def prune(journal):
    with journal.write() as tx:
        tx.prune(f"s/{stream}" for stream in range(0, 1000, 2))
    journal.compact()


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for work in (fill, killed_rebuild, doctor, rebuild, copy, export, prune):
        began = time.monotonic()
        if (child := os.fork()) == 0:
            try:
                with Journal("log", projections=[totals(1)] if work is fill else []) as opened:
                    work(opened)
                os._exit(0)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        _, status, usage = os.wait4(child, 0)
        assert status == (signal.SIGKILL if work is killed_rebuild else 0)
        megabytes = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        print(f"{work.__name__:>14} {time.monotonic() - began:6.1f} s {megabytes:5} MB", flush=True)
