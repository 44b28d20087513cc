"""500 three-step flows in each calling style. `flowkit_many` and `dbos_many` have the trials."""

from tools.bench.speed.rows import Row
from tools.bench.speed.trials import Bench

OURS, DBOS = "flowkit_many", "dbos_many"
FORMS = {"plan": "a plan", "code": "plain code"}


def in_a_loop(folder, rounds):
    return _rows(Bench(folder, rounds), "`start` in a loop", "in_a_loop", "in_a_loop", 10)


def at_once(folder, rounds):
    # DBOS has no call that starts many, so a script has only the loop.
    return _rows(Bench(folder, rounds), "`start_many`", "at_once", "in_a_loop", 30)


def gathered(folder, rounds):
    return _rows(Bench(folder, rounds), "`asyncio.gather`", "gathered", "gathered", 30, kinds=["async"])


def _rows(bench, style, ours, theirs, target, kinds=("async", "sync")):
    for kind in kinds:
        dbos, *forms = bench.in_turn(
            bench.figure(DBOS, theirs, kind), *(bench.figure(OURS, ours, f"{kind}_{form}") for form in FORMS)
        )
        for form, our in zip(FORMS.values(), forms, strict=True):
            work = f"500 flows of three {kind} steps, as {form}, by {style}"
            yield Row(work, "flows/s", our.figures, "DBOS", dbos.figures, target)
