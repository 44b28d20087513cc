"""Run made-up concurrent code through parks and a crash, and check that every replay saw the same.

Real delays decide what a first run sees, so two runs of one program may rightly differ. What must hold is
that within a run, each pass through the code observes what the last one does, as far as it gets.
"""

import asyncio
import itertools
import logging
import random

from flowkit.testing import TestEngine
from tools.evidence import concurrent_code as code

_HUNG_SECONDS = 30


def replay_faults(seed, crashes=None, warm_runs=0):
    """Run the program with this seed with a crash at each commit, or at those given. Return what broke."""
    part, faults = code.make_up(random.Random(seed)), []
    for commit in crashes or itertools.count(1):
        code.seen = code.Seen()
        engine = TestEngine(crash_at=commit, warm_runs=warm_runs).__enter__()
        logging.disable(logging.CRITICAL)
        try:
            found = asyncio.run(asyncio.wait_for(_play(engine, part), _HUNG_SECONDS))
            engine.close()
        except TimeoutError:
            return [f"with a crash at commit {commit}, it hangs"]  # Closing would hang too.
        finally:
            logging.disable(logging.NOTSET)
        faults += [f"with a crash at commit {commit}, {fault}" for fault in found]
        if faults or not (engine.crashed or crashes):
            break
    return faults


async def _play(engine, part):
    handle = await engine.astart(code.observer(part), id="run")
    for name in (*code.SIGNALS, "end"):
        await engine.aadvance(1)
        if not handle.status().ended:
            await engine.asignal("run", name, name)
    try:
        await handle
    except Exception as error:
        return [repr(error).partition("\\n")[0]]
    *earlier, last = code.seen.runs
    faults = [
        f"a pass saw {observed}, and the last saw {last}"
        for observed in earlier
        if observed != last[: len(observed)]
    ]
    repeats = sum(code.seen.starts.values()) - len(code.seen.starts)
    return faults[:1] + (["a step ran twice, with no crash"] if repeats and not engine.crashed else [])
