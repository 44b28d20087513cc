import asyncio
import sys

import pytest

from flowkit import Cancelled, Checked, ExternalJob, Fault, Graph, Node, Poll, action, flow
from flowkit.errors import ExternalJobLost, ExternalJobTimedOut, PollExhausted
from flowkit.testing import START, TestEngine
from flowkit.waits.external_job import Again, Exited, Lost, Running
from tests.support.running import calls
from tools.harness.processes import ROOT, eventually, started


@action
async def reached(wanted: int, attempt: int) -> Checked[str]:
    return Checked(attempt >= wanted, f"attempt {attempt}")


ready = Poll("ready", reached, interval=10, backoff="exponential", max_attempts=4)


def elapsed(engine):
    return (engine.clock.now() - START) / 1000


def test_a_poll_backs_off_until_its_check_is_satisfied():
    @flow
    def deploy() -> Node[str]:
        return ready(4).map(str.upper)

    for engine in TestEngine.crashing_at_every_commit():
        assert (engine.run(deploy()), elapsed(engine)) == ("ATTEMPT 4", 10 + 20 + 40)


def test_an_action_can_start_a_poll_and_leave_it_running(virtual):
    @action
    async def begin() -> str:
        return (await virtual.astart(ready(2))).id

    assert virtual.handle(virtual.run(begin())).result() == "attempt 2"


def test_a_poll_gives_up_without_a_last_sleep():
    lenient = Poll("lenient", reached, interval=10, max_attempts=2, on_timeout="return-last")
    with TestEngine() as engine:
        with pytest.raises(PollExhausted) as exhausted:
            engine.run(ready(5))
        assert (exhausted.value.attempts, elapsed(engine)) == (4, 70)
        assert engine.run(lenient(5)) == "attempt 2"
    assert {"sleep", "handoff"}.isdisjoint(
        name for vertex in Graph.build(ready(5, attempt=4)).nodes for name in (vertex.name, vertex.kind)
    )


def test_a_poll_refuses_a_schedule_or_a_check_that_cannot_work():
    @action
    def bare() -> bool:
        return True

    with pytest.raises(ValueError, match="schedule is too long"):
        Poll("endless", reached, interval=1, max_attempts=2000, backoff="exponential")
    with pytest.raises(TypeError, match="return Checked"):
        Poll("bare", bare, interval=1, max_attempts=2)


render = ExternalJob(
    "render", payload=str, handle=int, success=str, probe_every=10, probe_max=25, timeout=100, restarts=1
)


class Provider:
    """Answers each probe from a script, and notes each call with its generation and time."""

    def __init__(self, *statuses, collect_error=None, start_error=None):
        self.statuses, self.collect_error, self.start_error = list(statuses), collect_error, start_error
        self.calls = []
        functions = {name: getattr(self, name) for name in ("start", "status", "collect", "cancel")}
        self.engine = TestEngine(implementations=render.implement(**functions))

    def note(self, operation, key):
        self.calls.append(f"{operation} {key.removeprefix('job#')} {elapsed(self.engine):g}")

    async def start(self, payload, key):
        self.note("start", key)
        if self.start_error:
            raise self.start_error
        return 7

    async def status(self, handle, key):
        self.note("status", key)
        status = self.statuses.pop(0) if self.statuses else Running()
        return await status(self) if callable(status) else status

    async def collect(self, handle, key, exited):
        self.note("collect", key)
        if error := self.collect_error:
            self.collect_error = None
            raise error
        return f"{handle} exited {exited.exit_code}"

    async def cancel(self, handle, key):
        self.note("cancel", key)

    def run(self):
        with self.engine:
            return self.engine.run(render("scene"), id="job")


def test_a_job_is_probed_ever_less_often_and_collected_whatever_its_exit_code():
    provider = Provider(Running(), Running(), Running(), Exited(3))
    assert provider.run() == "7 exited 3"
    assert provider.calls == [
        *("start g1 0", "status g1 0", "status g1 10", "status g1 30", "status g1 55", "collect g1 55")
    ]


def test_a_job_declares_the_errors_of_its_provider():
    times = {"probe_every": 1, "probe_max": 1, "timeout": 9}
    job = ExternalJob("encode", payload=str, handle=int, success=str, raises=PermissionError, **times)

    def refuse(*_):
        raise PermissionError("quota")

    code = job.implement(start=refuse, status=refuse, collect=refuse, cancel=refuse)
    with TestEngine(implementations=code) as engine, pytest.raises(PermissionError) as raised:
        engine.run(job("film"))
    assert Fault.of(raised.value).kind == "expected"


def test_a_new_worker_takes_up_the_job_of_a_flow_that_it_was_given(open_engine, clock):
    @flow
    def film() -> Node[str]:
        return render("scene")

    def provider(status):
        return render.implement(
            start=lambda scene, key: 7,
            status=lambda handle, key: status,
            collect=lambda handle, key, exited: "frames",
            cancel=lambda handle, key: None,
        )

    first = open_engine(implementations=provider(Running()), clock=clock)
    first.start(film(), id="film")
    eventually(lambda: [run.reason for run in first.runs()] == ["timer", "child"])
    first.close()
    clock.advance(10)
    second = open_engine(flows=[film], implementations=provider(Exited(0)), clock=clock)
    assert second.handle("film").result(timeout=60) == "frames"


def test_a_lost_job_is_cancelled_before_it_is_replaced_and_restarts_run_out():
    provider = Provider(Lost(), Exited(0), collect_error=Again("bad output"))
    with pytest.raises(ExternalJobLost) as lost:
        provider.run()
    assert lost.value.key == "job#g2"
    assert provider.calls == [
        *("start g1 0", "status g1 0", "cancel g1 0"),
        *("start g2 10", "status g2 10", "collect g2 10", "cancel g2 10"),
    ]


async def hang(provider):
    provider.engine.clock.advance(100)
    await asyncio.Event().wait()


async def exit_too_late(provider):
    provider.engine.clock.advance(100)
    return Exited(0)


@pytest.mark.parametrize("probe", [hang, exit_too_late])
def test_a_probe_that_outlasts_the_deadline_cancels_without_collecting(probe):
    provider = Provider(probe)
    with pytest.raises(ExternalJobTimedOut):
        provider.run()
    assert provider.calls == ["start g1 0", "status g1 0", "cancel g1 100"]


def test_a_failed_start_is_not_followed_by_cancel():
    provider = Provider(start_error=PermissionError("quota"))
    with pytest.raises(PermissionError):
        provider.run()
    assert provider.calls == ["start g1 0"]


def test_a_replacement_delayed_past_the_deadline_never_starts():
    provider = Provider(*[Running()] * 4, Lost())
    with pytest.raises(ExternalJobTimedOut):
        provider.run()
    assert provider.calls[-2:] == ["status g1 80", "cancel g1 80"]


def test_cancelling_the_run_cancels_the_job_and_parking_does_not():
    provider = Provider()
    with provider.engine as engine:
        handle = engine.start(render("scene"), id="job")
        engine.advance(15)
        assert handle.status() == "suspended"
        handle.cancel()
        with pytest.raises(Cancelled):
            handle.result()
    assert provider.calls == ["start g1 0", "status g1 0", "status g1 10", "cancel g1 15"]


def test_a_job_whose_start_was_cut_short_is_found_again_and_cancelled(open_engine):
    async def start(payload, key):
        calls.append(f"start {key}")
        if len(calls) == 1:
            await asyncio.Event().wait()
        return 7

    def unexpected(*arguments):
        raise AssertionError

    code = render.implement(
        start=start,
        status=unexpected,
        collect=unexpected,
        cancel=lambda handle, key: calls.append(f"cancel {handle} {key}"),
    )
    handle = open_engine(implementations=code).start(render("scene"), id="job")
    eventually(lambda: calls)
    handle.cancel()
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["start job#g1", "start job#g1", "cancel 7 job#g1"]


def test_the_example_job_outlives_the_process_that_started_it(tmp_path):
    def run(*arguments):
        with started(
            sys.executable, ROOT / "examples" / "external_job.py", *arguments, cwd=tmp_path
        ) as process:
            return process.communicate()[0]

    assert "leaving it to run" in run("--leave")
    assert "there are 78498 primes below 1000000" in run()
    assert len(list(tmp_path.glob("jobs/*"))) == 1
