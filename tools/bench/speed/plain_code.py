"""The rows about one step after another: chains, the delay of a wake, an agent, and long conversations."""

from tools.bench.speed.comparisons import DBOS, MORE_OF_BRIEF_TRIALS, OURS
from tools.bench.speed.rows import Row
from tools.bench.speed.trials import Bench


def chains(folder, rounds):
    bench = Bench(folder, rounds)
    for kind, of_floor, of_dbos in (("async", 0.5, 3.5), ("sync", 0.33, None)):
        plan, code = (bench.figure(OURS, f"{kind}_{form}") for form in ("plan", "code"))
        for whose, theirs, target, count in (
            ("floor", bench.figure("floor", "commits"), of_floor, rounds * MORE_OF_BRIEF_TRIALS),
            ("DBOS", bench.figure(DBOS, f"{kind}_code"), of_dbos, rounds),
        ):
            planned, their, coded = bench.in_turn(plan, theirs, code, rounds=count)
            for form, our in (("a plan", planned), ("plain code", coded)):
                work = f"Chain of 1,000 {kind} steps, as {form}"
                yield Row(work, "steps/s", our.figures, whose, their.figures, target)


def signal(folder, rounds):
    bench = Bench(folder, rounds)
    ours, dbos, floor = bench.in_turn(*(bench.figure(each, "signal") for each in (OURS, DBOS, "floor")))
    work = "Signal from another process to the next step of a plan"
    yield Row(work, "ms", ours.figures, "DBOS", dbos.figures, at_most=0.4)
    work = "The same with bare APSW: a commit, a wake, a commit"
    yield Row(work, "ms", floor.figures, "DBOS", dbos.figures)


def message(folder, rounds):
    bench = Bench(folder, rounds)
    for kind, name in (("async", "message"), ("sync", "message_in_thread")):
        ours, dbos = bench.in_turn(bench.figure(OURS, name), bench.figure(DBOS, name))
        work = f"Message to the next step of a loop that parks each turn, as {kind} plain code"
        yield Row(work, "ms", ours.figures, "DBOS", dbos.figures, at_most=0.4)


def agent(folder, rounds):
    bench = Bench(folder, rounds)
    ours, dbos = bench.in_turn(bench.figure("agents", "on_flowkit"), bench.figure("agents", "on_dbos"))
    work = "Added to a pydantic-ai agent of 200 turns"
    yield Row(work, "ms", ours.figures, "DBOS", dbos.figures, at_most=0.33)


def conversations(folder, rounds):
    bench = Bench(folder, rounds)
    for name, work, turns in (
        ("warm_wake", "Warm wake of a conversation of 1 KB messages", 500),
        ("parking_loop", "A loop that parks each turn", 300),
    ):
        large, small = bench.in_turn(*(bench.figure("long_runs", name, n) for n in (turns, turns // 10)))
        whose = f"{turns // 10} turns"
        yield Row(f"{work}, {turns} turns", "ms of CPU", large.figures, whose, small.figures, at_most=15)
    [cold] = bench.in_turn(bench.figure("long_runs", "cold_wake", 500))
    yield Row("Cold wake of that conversation, 500 turns", "ms of CPU", cold.figures, at_most=500)


def parked(folder, rounds):
    bench = Bench(folder, rounds)
    warm, cold = (bench.once(bench.figure("long_runs", "park_many", 100_000, kept)) for kept in (500, 0))
    work = "Memory of a worker that has parked 100,000 runs"
    yield Row(work, "MB", warm.megabytes, "none kept warm", cold.megabytes)
