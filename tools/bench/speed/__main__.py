"""Print each comparison as a row of a Markdown table, and exit with 1 if any misses its target."""

import argparse
import os
import platform
import sys
import tempfile
from importlib.metadata import version

import apsw

from tools.bench.speed import comparisons, many_flows, plain_code

SECTIONS = {
    "chains": plain_code.chains,
    "signal": plain_code.signal,
    "message": plain_code.message,
    "agent": plain_code.agent,
    "conversations": plain_code.conversations,
    "parked": plain_code.parked,
    "flows": comparisons.flows,
    "start": many_flows.in_a_loop,
    "start_many": many_flows.at_once,
    "gather": many_flows.gathered,
    "processes": comparisons.processes,
    "log": comparisons.log,
    "growth": comparisons.growth,
    "square": comparisons.square,
    "postgres": comparisons.postgres,
}

parser = argparse.ArgumentParser(prog="python -m tools.bench.speed", description=__doc__)
parser.add_argument("--only", action="append", choices=SECTIONS, help="run this section; may be repeated")
parser.add_argument("--rounds", type=int, default=5, help="how many trials each median is taken over")
parser.add_argument("--folder", help="where to write, to measure another disk than the temporary folder's")
options = parser.parse_args()

peers = ", ".join(f"{name} {version(name)}" for name in ("dbos", "eventsourcing"))
print(
    f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
    f"SQLite {apsw.sqlite_lib_version()}, {peers}"
)
missed = 0
for name in options.only or SECTIONS:
    print(
        f"\n## {name}\n\n| Work | Ours | Compared with | Ratio | Target |\n|---|---|---|---|---|", flush=True
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for row in SECTIONS[name](folder, options.rounds):
            print(row, flush=True)
            missed += not row.met
sys.exit(f"\n{missed} missed" if missed else 0)
