"""Bit rot: flip one bit of a journal that holds the workload, and ask the doctor."""

import random
from contextlib import closing

import apsw

from journal import Journal, JournalError
from projections import verify
from tools.evidence.workload import PROJECTIONS, World, play
from tools.harness.bank import envelopes


def flip(folder, tally, *, seed, flips, anywhere=False):
    """Flip bits in events' values, or `anywhere`. Each must be found, unless it has changed no row."""
    chance, path = random.Random(seed), folder / "shop.journal"
    with Journal(path, durability="normal") as journal:
        play(journal, World(folder / "world", journal))
        journal.compact()
        log = envelopes(journal)
    whole, contents = path.read_bytes(), _contents(path)
    offsets = range(len(whole)) if anywhere else _offsets_of_values(whole, log)

    def examine(offset, bit):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 1 << bit]) + whole[offset + 1 :])
        if _is_noticed(path):
            tally.seen["found"] += 1
        elif _contents(path) == contents:
            tally.seen["changed nothing"] += 1
        else:
            yield f"bit {bit} of byte {offset} went unnoticed, before {whole[offset : offset + 40]!r}"

    for _ in range(flips):
        tally.judge(examine(chance.choice(offsets), chance.randrange(8)))


def _is_noticed(path):
    try:
        with Journal(path, mode="read") as journal:
            report = verify(journal, projections=PROJECTIONS)
    except JournalError:
        return True
    return not report.clean or bool(report.unchecked)


def _offsets_of_values(whole, log):
    """SQLite stores a row's values side by side. This finds each row's, from its stream to its checksum."""
    offsets = []
    for event in log:
        width = next(size for size in (1, 2, 3, 4, 6) if event.checksum < 1 << 8 * size - 1)
        end = whole.rindex(ending := event.data.encode() + event.checksum.to_bytes(width)) + len(ending)
        offsets += range(whole.rindex(event.stream.encode(), 0, end - len(ending)), end)
    return offsets


def _contents(path):
    with closing(apsw.Connection(str(path))) as file:
        tables = file.execute("SELECT name FROM pragma_table_list WHERE name NOT GLOB 'sqlite_*'").fetchall()
        return {
            table: file.execute(f'SELECT * FROM "{table}"').fetchall()
            for (table,) in tables
            if table != "journal_leases"
        }
