"""Runs whose code changes under them. Each function here returns one version of the same flow."""

import sys

import pytest

from flowkit import Cancelled, Node, Refused, Stuck, action, flow, wait_for
from flowkit.testing import TestEngine
from tests.support.running import calls, events_of, lines_of, note, parked
from tools.harness.processes import started

SCRIPT = """
import sys
from flowkit import Engine, Node, action, confirm, done, flow, step
from tests.support.running import parked, write_line

@action
def draft(topic: str) -> str:
    write_line("trace", "draft")
    return f"on {topic}"

@flow
def post(topic: str) -> Node[str]:
    text = draft(topic)
    return confirm("Publish?", context=text.output).branch(
        lambda yes: yes, then=text.map(lambda words: words.upper()), otherwise=done(""))

with Engine(sys.argv[1], flows=[post]) as engine:
    if questions := engine.questions():
        engine.answer(questions[0].token, True)
        print(engine.handle("post").result())
    else:
        parked(engine.start(post("cats"), id="post"))
"""


@pytest.mark.slow
def test_a_comment_a_log_line_and_a_moved_file_change_nothing(location, tmp_path):
    edited = SCRIPT.replace("    return f", '    step().log.debug("drafted")\n    return f').replace(
        "    text = ", '    """Post it."""\n    # Ask first.\n\n    text = '
    )
    (tmp_path / "moved").mkdir()
    for path, source in ((tmp_path / "app.py", SCRIPT), (tmp_path / "moved" / "blog.py", edited)):
        path.write_text(source)
        with started(sys.executable, path, location, cwd=tmp_path) as process:
            output = process.communicate()[0]
        assert process.returncode == 0
    assert (output, lines_of(tmp_path / "trace")) == ("ON CATS\n", ["draft"])


@action
async def reserve() -> str:
    calls.append("reserve")
    return "reserved"


@action(tier="irreversible")
async def charge(cents: int = 100) -> str:
    calls.append(f"charge {cents}")
    return "charged"


@action
async def ship(receipt: str, word: str) -> str:
    return f"{receipt}, {word}"


def planned(first, last=ship):
    @flow
    def order() -> Node[str]:
        receipt = first()
        return receipt.then(last(receipt.output, wait_for("go", str).output))

    return order


def coded(first):
    @action
    async def order() -> str:
        receipt = await first()
        return await ship(receipt, await wait_for("go", str))

    return order


@pytest.fixture
def deploy(open_engine):
    """Close the worker that is open, and open one with this version. The first starts the run."""
    engines = []

    def deploy(version, **options):
        for engine in engines:
            engine.close()
        engines.append(engine := open_engine(flows=[version], **options))
        if len(engines) == 1:
            parked(engine.start(version(), id="order"))
        else:
            engine.signal("order", "go", "gone")
        return engine.handle("order")

    return deploy


@pytest.mark.parametrize("order", [planned, coded])
def test_a_step_put_in_anothers_place_never_gets_its_result(deploy, order):
    deploy(order(reserve))
    handle = deploy(order(charge))
    with pytest.raises(Stuck, match="flowkit adopt") as stuck:
        handle.result()
    assert (stuck.value.status, calls) == ("plan_changed", ["reserve"])
    assert all(name in handle.poll().detail for name in ("reserve", "charge"))
    assert (deploy(order(reserve)).result(), calls) == ("reserved, gone", ["reserve"])


@pytest.mark.parametrize("order", [planned, coded])
def test_adopting_goes_on_under_the_new_code(deploy, order):
    deploy(order(reserve))
    handle = parked(deploy(order(charge)), "plan_changed")
    handle.adopt()
    assert (handle.result(), calls) == ("charged, gone", ["reserve", "charge 100"])


@pytest.mark.parametrize("order", [planned, coded])
def test_adopting_repeats_an_irreversible_step_only_if_it_is_named(deploy, order):
    deploy(order(charge))
    handle = parked(deploy(order(lambda: charge(200))), "plan_changed")
    for repeat in ([], ["ship"]):
        with pytest.raises(Refused, match="charge"):
            handle.adopt(repeat=repeat)
    assert handle.status() == "plan_changed"
    handle.adopt(repeat=["charge"])
    assert (handle.result(), calls) == ("charged, gone", ["charge 100", "charge 200"])


@action
async def courier(receipt: str, word: str) -> str:
    return "by courier"


def test_adopting_keeps_every_step_whose_key_stands(deploy):
    deploy(planned(charge))
    handle = parked(deploy(planned(charge, courier)), "plan_changed")
    assert "lose no step" in handle.poll().detail
    handle.adopt()
    assert (handle.result(), calls) == ("by courier", ["charge 100"])


def test_a_worker_may_adopt_by_itself_only_when_no_step_is_lost(deploy):
    deploy(planned(charge))
    parked(deploy(planned(reserve), on_plan_change="adopt"), "plan_changed")
    assert deploy(planned(charge, courier), on_plan_change="adopt").result() == "by courier"
    assert calls == ["charge 100"]


def test_old_and_new_workers_side_by_side_each_finish_their_own_runs(open_engine):
    versions = planned(reserve), planned(charge)
    engines = [open_engine(flows=[version]) for version in versions]
    handles = [
        parked(engine.start(version()))
        for engine, version in zip(engines, versions, strict=True)
        for _ in range(5)
    ]
    for handle in handles:
        engines[0].signal(handle.id, "go", "gone")
    results = [parked(handle, "completed").result() for handle in handles]
    assert results == ["reserved, gone"] * 5 + ["charged, gone"] * 5


def test_workers_that_cannot_drive_a_run_do_not_pass_it_back_and_forth(location, clock):
    with TestEngine(location, clock=clock, fakes={charge: lambda cents: "faked"}) as engine:
        engine.start(planned(charge)(), id="order")
        engine.settle()
    with (
        TestEngine(location, clock=clock, flows=[planned(reserve)]) as one,
        TestEngine(location, clock=clock, flows=[planned(reserve)]) as two,
    ):
        one.signal("order", "go", "gone")
        for engine in (one, two) * 5:
            engine.settle()
        assert len(events_of(one, "claimed")) <= 3


def test_starting_a_parked_run_again_with_changed_code_says_so_at_once(open_engine):
    first = open_engine()
    parked(first.start(planned(reserve)(), id="order"))
    first.close()
    with pytest.raises(Stuck, match="charge stands where reserve was"):
        open_engine().run(planned(charge)(), id="order")


def test_a_run_whose_plan_has_changed_is_still_undone_when_it_is_cancelled(deploy):
    deploy(planned(lambda: reserve().undo(note("release"))))
    handle = parked(deploy(planned(lambda: charge().undo(note("refund")))), "plan_changed")
    handle.cancel()
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["reserve", "release"]


def test_adopting_needs_the_code_and_an_open_run(deploy, open_engine):
    deploy(planned(reserve))
    with pytest.raises(Refused, match="does not know order"):
        open_engine(worker=False).handle("order").adopt()
    handle = parked(deploy(planned(reserve)), "completed")
    with pytest.raises(Refused, match="completed"):
        handle.adopt()
