"""Many short flows at once, on DBOS. `flowkit_many` has their twins."""

import asyncio

from dbos import DBOS

from tools.bench.speed import subject
from tools.bench.speed.dbos_flows import add_one_in_thread, chain, launched, timed
from tools.bench.speed.subject import CONCURRENT_FLOWS, rate

INPUTS = range(CONCURRENT_FLOWS)
RESULTS = [n + 3 for n in INPUTS]


@DBOS.workflow()
def three_steps(n):
    for _ in range(3):
        n = add_one_in_thread(n)
    return n


def in_a_loop(location, kind):
    def start_and_collect(inputs):
        handles = [DBOS.start_workflow(three_steps, n) for n in inputs]
        return [handle.get_result() for handle in handles]

    async def astart_and_collect(inputs):
        handles = [await DBOS.start_workflow_async(chain, 3, n) for n in inputs]
        return [await handle.get_result() for handle in handles]

    if kind == "async":  # It starts an async workflow only from a loop.
        return timed(
            location,
            len(INPUTS),
            lambda: astart_and_collect([0]),
            lambda: astart_and_collect(INPUTS),
            RESULTS,
        )
    with launched(location):
        start_and_collect([0])
        return rate(len(INPUTS), lambda: start_and_collect(INPUTS), RESULTS)


def gathered(location, kind):
    return timed(
        location,
        len(INPUTS),
        lambda: chain(3),
        lambda: asyncio.gather(*(chain(3, n) for n in INPUTS)),
        RESULTS,
    )


if __name__ == "__main__":
    subject.main(globals())
