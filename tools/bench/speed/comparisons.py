"""What is compared with what, and the targets."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import harmonic_mean

from tools.bench.speed.rows import Row
from tools.bench.speed.subject import CHAIN_STEPS, FATAL_STEP
from tools.bench.speed.trials import Bench, finish

OURS, DBOS = "flowkit_flows", "dbos_flows"
LARGE_PLAN = 100_000
CROWD_OF_RUNS = 100_000
CROWD_OF_SAYS = 1_000_000
CROWD_OF_EXCHANGES = 200_000
MORE_OF_BRIEF_TRIALS = 5
"""A trial of under a second is at the mercy of the machine's other users, so it is made more often."""


def flows(folder, rounds):
    bench = Bench(folder, rounds)
    yield _against_dbos(bench, "parallel", "One flow with 1,000 parallel steps", "steps/s", at_least=20)


def processes(folder, rounds):
    bench = Bench(folder, rounds)
    starts = (bench.time_to_line(each, "first_result", "1") for each in (OURS, DBOS))
    ours, dbos = bench.in_turn(*starts, rounds=rounds * MORE_OF_BRIEF_TRIALS)
    yield Row("Process start to first result", "ms", ours.figures, "DBOS", dbos.figures, at_most=0.4)
    yield Row("Memory of that process", "MB", ours.megabytes, "DBOS", dbos.megabytes, at_most=0.7)
    ours, dbos = bench.in_turn(
        *(bench.time_to_line(each, "reach_fatal_step", str(FATAL_STEP), kill=True) for each in (OURS, DBOS))
    )
    yield Row("Rerun after SIGKILL, to the next step", "ms", ours.figures, "DBOS", dbos.figures, at_most=0.25)
    for form, name in (("a plan", "async_plan"), ("plain code", "async_code")):
        yield Row(f"Stored per step, as {form}", "bytes", [_stored_per_step(bench, name)], at_most=600)


def log(folder, rounds):
    bench = Bench(folder, rounds * MORE_OF_BRIEF_TRIALS)
    for name, work, target in (
        ("append_singly", "Append, 1 a transaction", 1),
        ("append_in_batches", "Append, 1,000 a transaction", 3),
        ("read_back", "Read back, decoded", 4),
    ):
        ours, theirs = bench.in_turn(
            bench.figure("journal_log", name), bench.figure("eventsourcing_log", name)
        )
        yield Row(work, "events/s", ours.figures, "eventsourcing", theirs.figures, target)


def growth(folder, rounds):
    bench = Bench(folder, rounds)
    for name, work in (("async_plan", "Chain"), ("async_code", "Plain-code chain"), ("parallel", "Fan-out")):
        [before] = bench.in_turn(bench.figure(OURS, name))
        large = bench.once(bench.figure(OURS, name, LARGE_PLAN))
        [after] = bench.in_turn(bench.figure(OURS, name))
        usual = [
            harmonic_mean(before.figures + after.figures)
        ]  # A long run has its share of slow spells too.
        yield Row(f"{work} of 100,000 steps", "steps/s", large.figures, "1,000 steps", usual, 0.8)
        yield Row("Memory of that process", "MB", large.megabytes, at_most=500)

    files = [_filled(bench, "fill_with_runs", count) for count in (CROWD_OF_RUNS, 100)]
    for name, work in (
        ("open_engine", "Open an engine"),
        ("run_flow", "Run a flow"),
        ("list_page", "List 100"),
    ):
        trials = (bench.figure("crowds", name, location=file) for file in files)
        large, small = bench.in_turn(*trials, rounds=rounds * MORE_OF_BRIEF_TRIALS)
        yield Row(f"{work}, among 200,000 runs", "ms", large.figures, "200 runs", small.figures, at_most=1.2)
    rebuilt = bench.once(bench.figure("crowds", "rebuild_flows", location=files[0]))
    yield Row("Rebuild the flows projection", "events/s", rebuilt.figures, at_least=50_000)
    with ExitStack() as stack:
        workers = [stack.enter_context(bench.started("crowds", "idle", files[0])) for _ in range(10)]
        used = sum(float(worker.stdout.read()) for worker in workers)
        for worker in workers:
            finish(worker)
    yield Row("Ten idle workers together", "% of a core", [used], at_most=1)


def square(folder, rounds):
    bench = Bench(folder, rounds)
    files = [_filled(bench, "fill_with_talk", count) for count in (0, CROWD_OF_SAYS)]

    def commands(file):
        speaking_as = (Path(sys.executable).with_name("square"), "--location", file, "--as")
        yield bench.time_of_command(*speaking_as, "rei", "express", "@aoi are you there?")
        yield bench.time_of_command(*speaking_as, "aoi", "catch", "--now", expected="are you there?")

    baseline, *times = bench.in_turn(
        bench.time_of_command(sys.executable, "-c", "import apsw, msgspec, click"),
        *(command for file in files for command in commands(file)),
        rounds=rounds * MORE_OF_BRIEF_TRIALS,
        shuffled=False,  # Each catch takes the say before it.
    )
    for work, small, large in zip(
        ("`square express`", "`square catch --now`"), times, times[2:], strict=False
    ):
        yield Row(work, "ms", small.figures, "importing apsw, msgspec, click", baseline.figures, at_most=1.5)
        yield Row(f"{work}, among 1,000,000 says", "ms", large.figures, "none", small.figures, at_most=1.2)
    for talk, file in (
        ("one say in ten a mention", files[1]),
        ("each say a mention, with its receipt", _filled(bench, "fill_with_exchanges", CROWD_OF_EXCHANGES)),
    ):
        rebuilt = bench.once(bench.figure("crowds", "rebuild_square", location=file))
        yield Row(f"Rebuild the square: {talk}", "events/s", rebuilt.figures, at_least=50_000)


def postgres(folder, rounds):
    from tools.harness.postgres import Server, own_schema

    with closing(Server(durable=True)) as server, ExitStack() as schemas:

        def locate(subject):
            return schemas.enter_context(own_schema(server.url)) if subject == OURS else server.url

        bench = Bench(folder, rounds, locate)
        dbos, plan, code = bench.in_turn(
            bench.figure(DBOS, "async_code"),
            bench.figure(OURS, "async_plan"),
            bench.figure(OURS, "async_code"),
        )
        for form, ours in (("a plan", plan), ("plain code", code)):
            yield Row(
                f"Chain of 1,000 async steps, as {form}", "steps/s", ours.figures, "DBOS", dbos.figures, 2
            )
        yield _against_dbos(bench, "concurrent", "500 concurrent three-step flows", "flows/s", at_least=5)


def _against_dbos(bench, name, work, unit, **target):
    ours, dbos = bench.in_turn(bench.figure(OURS, name), bench.figure(DBOS, name))
    return Row(work, unit, ours.figures, "DBOS", dbos.figures, **target)


def _stored_per_step(bench, name):
    def size(steps):
        file = bench.new_file()
        bench.figure(OURS, name, steps, location=file)()
        return Path(file).stat().st_size

    return (size(CHAIN_STEPS + 1) - size(1)) / CHAIN_STEPS


def _filled(bench, name, count):
    file = bench.new_file()
    bench.figure("crowds", name, count, location=file)()
    return file
