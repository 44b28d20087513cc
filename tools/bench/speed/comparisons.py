"""What is compared with what, and the targets."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from tools.bench.speed.subject import CHAIN_STEPS, FATAL_STEP
from tools.bench.speed.trials import Bench, finish

OURS, DBOS = "flowkit_flows", "dbos_flows"
LARGE_PLAN = 100_000
CROWD_OF_RUNS = 100_000
CROWD_OF_SAYS = 1_000_000


class Row(NamedTuple):
    """A figure of ours. The target is for its ratio to `theirs`, or for itself if there is none."""

    work: str
    unit: str
    ours: float
    whose: str = ""
    theirs: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def score(self):
        return self.ours / (self.theirs or 1)

    @property
    def met(self):
        return (self.at_least or 0) <= self.score <= (self.at_most or self.score)

    def __str__(self):
        compared = f"{self.whose}: {_short(self.theirs)} | {self.score:.2f}" if self.theirs else " | "
        target = f"≥ {self.at_least:,}" if self.at_least else f"≤ {self.at_most:,}" if self.at_most else ""
        verdict = "" if self.met else ", **missed**"
        return f"| {self.work} | {_short(self.ours)} {self.unit} | {compared} | {target}{verdict} |"


def _short(number):
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def flows(folder, rounds):
    bench = Bench(folder, rounds)
    for kind, of_floor, of_dbos in (("async", 0.5, 3.5), ("sync", 0.33, None)):
        floor, dbos, *ours = bench.medians(
            bench.figure("floor", "commits"),
            bench.figure(DBOS, f"{kind}_code"),
            bench.figure(OURS, f"{kind}_plan"),
            bench.figure(OURS, f"{kind}_code"),
        )
        for form, our in zip(("a plan", "plain code"), ours, strict=True):
            work = f"Chain of 1,000 {kind} steps, as {form}"
            yield Row(work, "steps/s", our.figure, "floor", floor.figure, of_floor)
            yield Row(work, "steps/s", our.figure, "DBOS", dbos.figure, of_dbos)
    yield _against_dbos(bench, "concurrent", "500 concurrent three-step flows", "flows/s", at_least=25)
    yield _against_dbos(bench, "parallel", "One flow with 1,000 parallel steps", "steps/s", at_least=20)
    yield _against_dbos(bench, "signal", "Signal from another process to the next step", "ms", at_most=0.33)

    ours, dbos = bench.medians(*(bench.time_to_line(each, "first_result", "1") for each in (OURS, DBOS)))
    yield Row("Process start to first result", "ms", ours.figure, "DBOS", dbos.figure, at_most=0.4)
    yield Row("Memory of that process", "MB", ours.megabytes, "DBOS", dbos.megabytes, at_most=0.7)
    ours, dbos = bench.medians(
        *(bench.time_to_line(each, "reach_fatal_step", str(FATAL_STEP), kill=True) for each in (OURS, DBOS))
    )
    yield Row("Rerun after SIGKILL, to the next step", "ms", ours.figure, "DBOS", dbos.figure, at_most=0.25)
    for form, name in (("a plan", "async_plan"), ("plain code", "async_code")):
        yield Row(f"Stored per step, as {form}", "bytes", _stored_per_step(bench, name), at_most=600)


def log(folder, rounds):
    bench = Bench(folder, rounds)
    for name, work, target in (
        ("append_singly", "Append, 1 a transaction", 1),
        ("append_in_batches", "Append, 1,000 a transaction", 3),
        ("read_back", "Read back, decoded", 4),
    ):
        ours, theirs = bench.medians(
            bench.figure("journal_log", name), bench.figure("eventsourcing_log", name)
        )
        yield Row(work, "events/s", ours.figure, "eventsourcing", theirs.figure, target)


def growth(folder, rounds):
    bench = Bench(folder, rounds)
    for name, work in (("async_plan", "Chain"), ("async_code", "Plain-code chain"), ("parallel", "Fan-out")):
        [small] = bench.medians(bench.figure(OURS, name))
        large = bench.figure(OURS, name, LARGE_PLAN)()
        yield Row(f"{work} of 100,000 steps", "steps/s", large.figure, "1,000 steps", small.figure, 0.8)
        yield Row("Memory of that process", "MB", large.megabytes, at_most=500)

    files = [_filled(bench, "fill_with_runs", count) for count in (CROWD_OF_RUNS, 100)]
    for name, work in (
        ("open_engine", "Open an engine"),
        ("run_flow", "Run a flow"),
        ("list_page", "List 100"),
    ):
        large, small = bench.medians(*(bench.figure("crowds", name, location=file) for file in files))
        yield Row(f"{work}, among 200,000 runs", "ms", large.figure, "200 runs", small.figure, at_most=1.2)
    rebuilt = bench.figure("crowds", "rebuild_flows", location=files[0])()
    yield Row("Rebuild the flows projection", "events/s", rebuilt.figure, at_least=50_000)
    with ExitStack() as stack:
        workers = [stack.enter_context(bench.started("crowds", "idle", files[0])) for _ in range(10)]
        used = sum(float(worker.stdout.read()) for worker in workers)
        for worker in workers:
            finish(worker)
    yield Row("Ten idle workers together", "% of a core", used, at_most=1)


def square(folder, rounds):
    bench = Bench(folder, rounds)
    files = [_filled(bench, "fill_with_talk", count) for count in (0, CROWD_OF_SAYS)]

    def commands(file):
        speaking_as = (Path(sys.executable).with_name("square"), "--location", file, "--as")
        yield bench.time_of_command(*speaking_as, "rei", "express", "@aoi are you there?")
        yield bench.time_of_command(*speaking_as, "aoi", "catch", "--now", expected="are you there?")

    baseline, *times = bench.medians(
        bench.time_of_command(sys.executable, "-c", "import apsw, msgspec, click"),
        *(command for file in files for command in commands(file)),
        rounds=rounds * 10,
    )
    for work, small, large in zip(
        ("`square express`", "`square catch --now`"), times, times[2:], strict=False
    ):
        yield Row(work, "ms", small.figure, "importing apsw, msgspec, click", baseline.figure, at_most=1.5)
        yield Row(f"{work}, among 1,000,000 says", "ms", large.figure, "none", small.figure, at_most=1.2)
    rebuilt = bench.figure("crowds", "rebuild_square", location=files[1])()
    yield Row("Rebuild the square projection", "events/s", rebuilt.figure, at_least=50_000)


def postgres(folder, rounds):
    from tests.postgres import Server, own_schema

    with closing(Server(durable=True)) as server, ExitStack() as schemas:

        def locate(subject):
            return schemas.enter_context(own_schema(server.url)) if subject == OURS else server.url

        bench = Bench(folder, rounds, locate)
        dbos, plan, code = bench.medians(
            bench.figure(DBOS, "async_code"),
            bench.figure(OURS, "async_plan"),
            bench.figure(OURS, "async_code"),
        )
        for form, ours in (("a plan", plan), ("plain code", code)):
            yield Row(
                f"Chain of 1,000 async steps, as {form}", "steps/s", ours.figure, "DBOS", dbos.figure, 2
            )
        yield _against_dbos(bench, "concurrent", "500 concurrent three-step flows", "flows/s", at_least=5)


def _against_dbos(bench, name, work, unit, **target):
    ours, dbos = bench.medians(bench.figure(OURS, name), bench.figure(DBOS, name))
    return Row(work, unit, ours.figure, "DBOS", dbos.figure, **target)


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
