"""Actions with `process=True`, in real processes."""

import asyncio
import ctypes
import functools
import importlib
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextvars import Context, ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from flowkit import (
    Action,
    Cancelled,
    DeclarationError,
    Engine,
    FlowError,
    PlanError,
    RetryPolicy,
    Secret,
    StepTimeout,
    Stuck,
    action,
    each,
    flow,
    race,
    step,
)
from flowkit.errors import InvalidValue, ProcessCrashed
from flowkit.testing import TestEngine
from journal import ManualClock
from tests.support.running import appears, events_of, lines_of, note, worker_process, write_line
from tools.harness.processes import PATIENCE, eventually, output_of, started

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
TWICE = RetryPolicy(max_attempts=2, initial=0.001)
tenant = ContextVar("tenant", default="nobody")


class Request:
    id = ContextVar("request_id", default="none")


@pytest.fixture
def engine(location):
    with Engine(location, processes=2, propagate=[tenant, Request.id]) as engine:
        yield engine


def is_alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def pids_in(trace):
    return eventually(lambda: lines_of(trace))[0].split()


@action(process=True)
def pid() -> int:
    return os.getpid()


# What can be sent


@dataclass(frozen=True)
class Order:
    total: Decimal
    at: datetime
    tags: set[str]


@action(process=True)
def double(order: Order) -> Order:
    return Order(order.total * 2, order.at, order.tags | {"doubled"})


@action(process=True)
async def shout(text: str) -> str:
    await asyncio.sleep(0)
    return text.upper()


@action(process=True)
@functools.cache
def remembered(number: int) -> int:
    return number + 1


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @action(process=True)
    def scale(self, number: int) -> int:
        return number * self.factor


def power(base: int, exponent: int) -> int:
    return base**exponent


def test_steps_run_in_another_process_which_is_reused_and_ends_with_the_engine(location):
    with Engine(location) as engine:
        first, second = engine.run(pid()), engine.run(pid())
    assert first == second != os.getpid()
    assert not is_alive(first)


def test_functions_methods_partials_and_closures_all_run(engine):
    offset = 100

    def factorial(number):
        return 1 if number < 2 else number * factorial(number - 1)

    @action(process=True)
    def closure(number: int) -> int:
        return factorial(number) + offset

    order = Order(Decimal("1.10"), datetime(2026, 1, 1, tzinfo=UTC), {"new"})
    assert engine.run(double(order)) == Order(Decimal("2.20"), order.at, {"new", "doubled"})
    assert engine.run(shout("hi")) == "HI"
    assert engine.run(remembered(1)) == 2
    assert engine.run(Scaler(3).scale(2)) == 6
    assert engine.run(action(functools.partial(power, exponent=3), process=True)(2)) == 8
    assert engine.run(closure(4)) == 124


@pytest.mark.slow
def test_an_implementation_runs_in_a_process_and_a_fake_in_the_test(location):
    where = Action.declare("where", success=int, process=True)
    with Engine(location, implementations=[where.implement(lambda: os.getpid())]) as engine:
        assert engine.run(where()) != os.getpid()
    with TestEngine(fakes={pid: os.getpid}) as engine:
        assert engine.run(pid()) == os.getpid()
    with TestEngine() as engine:
        assert engine.run(pid()) != os.getpid()


def test_arrays_and_frames_go_both_ways(engine):
    import numpy as np
    import pandas as pd

    @action(process=True)
    def weigh(frame: pd.DataFrame, weights: np.ndarray) -> pd.DataFrame:
        return frame.assign(weighed=frame["count"] * weights)

    frame, weights = pd.DataFrame({"count": range(50_000)}), np.linspace(0, 1, 50_000)
    pd.testing.assert_frame_equal(engine.run(weigh(frame, weights)), weigh.fn(frame, weights))


def test_what_is_known_not_to_work_is_refused_as_it_is_declared():
    lock = threading.Lock()

    @dataclass
    class Local:
        number: int

    def locks() -> None:
        lock.acquire()

    def takes_local(values: list[Local]) -> None: ...

    for fn, options, message in [
        (locks, {}, "make locks, clients and open files inside the action"),
        (functools.partial(power, lock), {}, "cannot pickle '_thread.lock'"),
        (takes_local, {}, "Local cannot be imported there, so define it at the top level"),
        (power, {"transactional": True}, "cannot have process=True"),
        (power, {"process": 4}, "process is True or False"),
    ]:
        with pytest.raises(DeclarationError, match=message):
            action(fn, **{"process": True, **options})
    with pytest.raises(ValueError, match="processes"):
        Engine(":memory:", processes=0)


@action(process=True)
def misuse(how: str) -> int:
    match how:
        case "node":
            note("nested").run()
        case "resource":
            step().resource(str)
        case "tx":
            _ = step().tx
        case "engine":
            Engine(":memory:").run(note("nested"))
        case "lock":
            return threading.Lock()
    return "text"


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("node", PlanError, "process=True runs no nodes"),
        ("resource", DeclarationError, "stays in the worker"),
        ("tx", DeclarationError, "has no transaction"),
        ("engine", PlanError, "cannot be a worker"),
        ("lock", PlanError, "the result of misuse cannot be sent"),
        ("type", InvalidValue, "the result of misuse"),
    ],
)
@pytest.mark.slow
def test_what_cannot_work_there_says_so(engine, how, kind, message):
    with pytest.raises(kind, match=message):
        engine.run(misuse(how))


# Scripts and notebooks

SCRIPT = """
import os, sys, xml.dom.minidom
from dataclasses import dataclass
from flowkit import Engine, action
print("top", flush=True)

@dataclass
class Point:
    x: int

class Odd(Exception):
    pass

@action(process=True)
def plain(x: int) -> str:
    print("printed")
    return xml.dom.minidom.parseString(f"<a{x * FACTOR}/>").firstChild.tagName

def moved(point: Point) -> Point:
    if point.x % 2:
        raise Odd(point.x)
    return Point(point.x + 2)

def main():
    with Engine("a.journal") as engine:
        print(engine.run(plain(2)), flush=True)
        move = action(moved, process=True)
        assert engine.run(move(Point(2))) == Point(4)
        try:
            engine.run(move(Point(1)))
        except Odd:
            print("odd")
FACTOR = 3
"""


def run_script(folder, source, *arguments):
    (folder / "job.py").write_text(source)
    with started(sys.executable, *(arguments or ["job.py"]), cwd=folder, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    return output.split(), errors


@pytest.mark.parametrize("arguments", [["job.py"], ["-m", "job"]])
def test_a_script_with_a_guard_is_imported_once_for_each_process(tmp_path, arguments):
    output, _ = run_script(tmp_path, SCRIPT + "if __name__ == '__main__':\n    main()", *arguments)
    assert output == ["top", "top", "printed", "a6", "odd"]


def test_a_script_without_a_guard_is_never_run_again(tmp_path):
    output, errors = run_script(tmp_path, SCRIPT + "main()")
    assert output == ["top", "printed", "a6"]
    assert "Point cannot be imported there, so put what the script does under `if __name__" in errors


def test_an_engine_outside_the_guard_is_not_started_again(tmp_path):
    output, errors = run_script(tmp_path, SCRIPT + "main()\nif __name__ == '__main__':\n    pass")
    assert output == ["top", "top"]
    assert "began to use an engine: put that under `if __name__" in errors


def test_the_command_runs_a_file_s_action_in_a_process(tmp_path):
    command = ["-c", "from flowkit.cli import main; main()", "run", "job.py:plain", "--input", '{"x": 1}']
    command += ["--journal", "a.journal"]
    output, errors = run_script(tmp_path, SCRIPT, *command)
    assert output[-2:] == ["printed", "a3"], errors


def test_a_notebook_s_functions_are_copied_as_they_are_at_each_call(tmp_path):
    source = """
        from flowkit import Engine, action
        engine = Engine(":memory:")

        @action
        def helper(x: int) -> int:
            return x * factor

        @action(process=True)
        def cell(x: int) -> int:
            return sum(helper.fn(each) for each in range(x))

        for factor in (1, 10):
            print(engine.run(cell(3)))
        engine.close()
    """
    assert output_of(source, cwd=tmp_path).split() == ["3", "30"]


def test_a_module_that_is_reloaded_is_not_run_as_it_was(engine, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "from flowkit import action\n@action(process=True)\ndef version() -> int:\n    return {}\n"
    (tmp_path / "edited.py").write_text(source.format(1))
    module = importlib.import_module("edited")
    try:
        assert engine.run(module.version()) == 1
        (tmp_path / "edited.py").write_text(source.format(200))
        assert engine.run(importlib.reload(module).version()) == 200
    finally:
        del sys.modules["edited"]


# Errors and `step()`


class Rejected(Exception):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


@action(process=True, retry=TWICE)
def reject() -> None:
    raise Rejected(status=400 + step().attempt) from KeyError("why")


def test_an_error_comes_back_as_its_class_with_its_traceback(location):
    with Engine(location, faults={Rejected: "user"}) as engine:
        with pytest.raises(Rejected) as raised:
            engine.run(reject())
        assert events_of(engine, "step.failed")[-1].error.fault == "user"
    assert raised.value.status == 402
    assert isinstance(raised.value.__cause__, KeyError)
    assert "raise Rejected(status=400 + step().attempt)" in "".join(raised.value.__notes__)


@action(process=True, idempotency_key="the key")
def report() -> list[str]:
    step().log.warning("working", lock=threading.Lock(), rows=3)
    logging.getLogger("app").warning("%d rows", 3)
    print("printed")
    step().emit({"done": 1})
    for number in range(3):
        step().stream("numbers", Decimal).write(Decimal(number))
    return [step().run_id, step().idempotency_key, tenant.get(), Request.id.get(), os.environ["STAGE"]]


@pytest.mark.slow
def test_a_step_sees_and_tells_what_it_would_in_a_thread(engine, caplog, capsys, monkeypatch):
    engine.run(pid())
    monkeypatch.setenv("STAGE", "late")
    with_request, with_tenant = Request.id.set("r1"), tenant.set("acme")
    handle = engine.start(report(), id="first")
    Request.id.reset(with_request)
    tenant.reset(with_tenant)
    assert handle.result() == ["first", "the key", "acme", "r1", "late"]
    assert [item.value for item in handle.stream("numbers", Decimal)] == [0, 1, 2]
    assert handle.steps()[0].progress == {"done": 1}
    assert re.search("working .*run='first'.*rows=3", caplog.text)
    assert ("app", logging.WARNING, "3 rows") in caplog.record_tuples
    assert capsys.readouterr().out == "printed\n"
    assert engine.run(report())[2:4] == ["nobody", "none"]


@action(process=True)
def leak(secret: Secret, how: str) -> str:
    value = secret.reveal()
    step().log.warning(f"using {value}")
    step().emit(value)
    if how == "raise":
        raise ValueError(value, value.encode())
    if how == "stream":
        step().stream("out").write(value)
    return value


@pytest.mark.parametrize("how", ["raise", "stream", "return"])
@pytest.mark.parametrize("size", [1, 12])
def test_a_secret_that_is_revealed_there_is_never_stored_or_logged(engine, caplog, monkeypatch, how, size):
    monkeypatch.setenv("TOKEN", value := f"Zq{os.urandom(size).hex()}")
    with pytest.raises((ValueError, InvalidValue), match="secret TOKEN"):
        engine.run(leak(Secret.env("TOKEN"), how))
    assert "using <secret TOKEN>" in caplog.text
    stored = [bytes(each.progress) for each in events_of(engine, "step.progressed")]
    assert stored == [b'"<secret TOKEN>"']
    assert value not in f"{caplog.text}{stored}{list(engine.journal.events())}"


@action(process=True, capabilities=["fs:write:out/**"])
def use_service(service: str, target: str) -> None:
    if service == "fs":
        step().fs.write_text(target, "text")
    elif service == "spawn":
        step().spawn.run([target])
    else:
        assert step().http.get
        step().require("model:call", target)


def test_guarded_services_keep_to_the_step_s_capabilities(location, tmp_path):
    (folder := tmp_path / "work" / "out").mkdir(parents=True)
    with Engine(location, workspace=folder.parent) as engine:
        engine.run(use_service("fs", "out/a"))
        assert (folder / "a").read_text() == "text"
        for service, target in [("fs", "b"), ("spawn", "true"), ("own", "big")]:
            with pytest.raises(FlowError) as raised:
                engine.run(use_service(service, target))
            assert type(raised.value).__name__ == "CapabilityDenied"


@action(process=True)
def open_files() -> list[str]:
    return [str(each.resolve()) for each in Path("/proc/self/fd").iterdir()]


@on_linux
def test_it_inherits_none_of_the_journal_s_files(engine):
    assert [name for name in engine.run(open_files()) if "test.journal" in name] == []


# Crashes and kills


def crash(how: str, times: int = 9) -> int:
    if step().attempt <= times:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        match how:
            case "segfault":
                ctypes.string_at(0)
            case "exit":
                os._exit(3)
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "memory":
                resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
                bytearray(2 << 30)
    return step().attempt


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("segfault", ProcessCrashed, "the process of crash was ended by SIGSEGV"),
        ("exit", ProcessCrashed, "exited with code 3"),
        ("killed", ProcessCrashed, "SIGKILL, as it is when memory runs out"),
        pytest.param("memory", MemoryError, None, marks=on_linux),
    ],
)
@pytest.mark.slow
def test_a_crash_fails_its_step_alone_and_is_retried(engine, tmp_path, how, kind, message):
    crashing = action(crash, process=True, retry=TWICE)
    beside = engine.start(meet(str(tmp_path / "trace"), 2))
    pids_in(tmp_path / "trace")
    with pytest.raises(kind, match=message):
        engine.run(crashing(how))
    assert engine.run(crashing(how, 1)) == 2
    write_line(tmp_path / "trace", "the test")
    beside.result()
    assert len(lines_of(tmp_path / "trace")) == 2


@pytest.mark.slow
def test_an_irreversible_step_that_crashes_is_in_doubt_unless_its_key_allows_a_retry(engine):
    keyless = action(crash, name="keyless", process=True, tier="irreversible", retry=TWICE)
    keyed = action(crash, name="keyed", process=True, tier="irreversible", retry=TWICE, idempotency_key="k")
    assert engine.run(keyed("exit", 1)) == 2
    for handle in (engine.start(keyless("exit", 1)), engine.start(keyed("exit"))):
        with pytest.raises(Stuck, match="exited with code 3"):
            handle.result()
        handle.settle(handle.steps()[0].name, 7)
        assert handle.result() == 7


def test_a_process_that_died_while_idle_costs_no_step(engine):
    os.kill(first := engine.run(pid()), signal.SIGKILL)
    assert engine.run(pid()) != first


def hold_the_gil(trace: str) -> None:
    """Start a program that stays in the group and, on Linux, one that leaves it. Then never come back."""
    sleepers = [
        subprocess.Popen(["sleep", "170"], start_new_session=leaves)
        for leaves in (False, sys.platform == "linux")
    ]
    write_line(trace, " ".join(str(each) for each in [os.getpid(), *(each.pid for each in sleepers)]))
    ctypes.PyDLL(None).sleep(170)


hang = action(hold_the_gil, name="hang", process=True, timeout=100)
hang_for_real = action(hold_the_gil, name="hang_for_real", process=True, timeout=100, tier="irreversible")


@action
async def once_there(path: str) -> None:
    await appears(path)


@flow
def lose_race(trace: str):
    return race(hang(trace), once_there(trace + ".go"))


@pytest.mark.parametrize("declared", [hang, hang_for_real], ids=["sealed", "irreversible"])
@pytest.mark.parametrize("how", ["timeout", "cancel"])
@pytest.mark.slow
def test_a_timeout_or_a_cancel_kills_it_and_all_that_it_started(location, tmp_path, declared, how):
    clock = ManualClock(1_000_000)
    with Engine(location, clock=clock) as engine:
        handle = engine.start(declared(str(tmp_path / "trace")))
        pids = pids_in(tmp_path / "trace")
        handle.cancel() if how == "cancel" else clock.set(1_100_000)
        with pytest.raises(Cancelled if how == "cancel" else StepTimeout if declared is hang else Stuck):
            handle.result()
        assert not any(map(is_alive, pids))
        doubts = [each for each in events_of(engine, "step.waiting") if each.reason == "in_doubt"]
        assert len(doubts) == (declared is hang_for_real)


def test_the_loser_of_a_race_is_killed(engine, tmp_path):
    handle = engine.start(lose_race(str(tmp_path / "trace")))
    pids = pids_in(tmp_path / "trace")
    (tmp_path / "trace.go").touch()
    handle.result()
    assert not any(map(is_alive, pids))


def test_it_does_not_outlive_a_worker_that_is_killed(location, tmp_path):
    with Engine(location, worker=False) as client, worker_process(location, hang) as worker:
        client.start(hang(str(tmp_path / "trace")))
        pids = pids_in(tmp_path / "trace")
        worker.kill()
        eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("serving", ["engine.serve()", "with engine: engine.handle('a').result()"])
@pytest.mark.parametrize("reaches_step", [False, True], ids=["ctrl-c", "service-manager"])
@pytest.mark.slow
def test_a_stop_signal_records_no_failure(location, tmp_path, serving, reaches_step):
    source = f"""
        import signal, sys
        from flowkit import Engine
        from {__name__} import hang
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if "serve" not in {serving!r}:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        engine = Engine(sys.argv[1], flows=[hang], grace=0.2)
        {serving}
    """
    argv = sys.executable, "-c", textwrap.dedent(source), location
    with Engine(location, worker=False) as client:
        handle = client.start(hang(str(tmp_path / "trace")), id="a")
        with started(*argv, start_new_session=True, stderr=subprocess.DEVNULL) as worker:
            pids = pids_in(tmp_path / "trace")
            if reaches_step:
                os.kill(int(pids[0]), signal.SIGTERM)
            os.killpg(worker.pid, signal.SIGTERM if reaches_step else signal.SIGINT)
            worker.wait(PATIENCE)
        assert not any(map(is_alive, pids))
        assert events_of(client, "step.failed") == []
        assert not handle.status().ended


# How many


@action(process=True)
def meet(trace: str, count: int, number: int = 0) -> int:
    write_line(trace, os.getpid())
    while len(lines_of(trace)) < count:
        time.sleep(0.005)
    return os.getpid()


@action
def in_thread() -> str:
    return "ran"


@flow
def crowd(trace: str):
    return each(list(range(6)), lambda number: meet(trace, 3, number))


def test_processes_are_bounded_and_leave_the_threads_to_other_steps(location, tmp_path):
    with Engine(location, processes=2, threads=1) as engine:
        handle = engine.start(crowd(str(trace := tmp_path / "trace")))
        eventually(lambda: len(lines_of(trace)) == 2)
        assert engine.run(in_thread()) == "ran"
        assert len(lines_of(trace)) == 2
        write_line(trace, "the test")
        assert len(set(handle.result())) == 2


REQUEST = {"variables": [ContextVar("buried", default="nobody")]}


@action(process=True)
def read_buried() -> str:
    return REQUEST["variables"][0].get()


def test_a_propagated_variable_that_its_process_could_not_find_is_refused(open_engine):
    [variable] = REQUEST["variables"]
    engine, context = open_engine(propagate=[variable]), Context()
    context.run(variable.set, "acme")
    with pytest.raises(PlanError, match="can find the context variable 'buried'"):
        context.run(engine.run, read_buried())
