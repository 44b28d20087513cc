"""Steps see the context variables of the code that awaits them, and propagated ones on any worker."""

import asyncio
import enum
import gc
import uuid
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from flowkit import (
    DeclarationError,
    Engine,
    IdentityConflict,
    Incidental,
    Node,
    RetryPolicy,
    Secret,
    Stuck,
    action,
    each,
    fail,
    flow,
    gather,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import InvalidValue
from flowkit.testing import TestEngine
from tests.support.running import calls, parked
from tools.harness.processes import eventually, python

tenant = ContextVar("tenant", default="nobody")
request = ContextVar("request", default="none")


def given(function, *arguments, **values):
    """Call a function in a context in which only these variables are set."""
    context = Context()
    for name, value in values.items():
        context.run(globals()[name].set, value)
    return context.run(function, *arguments)


@action
async def who(tag: int = 0) -> str:
    return tenant.get()


@action
def who_in_thread() -> str:
    return tenant.get()


@action(transactional=True)
def who_in_transaction() -> str:
    step().after_commit(lambda _: calls.append(tenant.get()))
    return tenant.get()


@action
async def meddle() -> str:
    tenant.set("meddler")
    return await who()


@flow
def everyone() -> Node[list[str]]:
    return meddle().then(
        gather(
            [
                who(),
                who_in_thread(),
                who_in_transaction(),
                who(1).map(lambda _: tenant.get()),
                each([2], who).map(lambda names: names[0]),
            ]
        )
    )


@action
async def awaits_everyone() -> list[str]:
    tenant.set("acme")
    return [*await everyone(), await asyncio.to_thread(who(3).run), tenant.get()]


@action
def runs_everyone() -> list[str]:
    tenant.set("acme")
    return [*everyone().run(), who(3).run(), tenant.get()]


@pytest.mark.parametrize("code", [awaits_everyone, runs_everyone])
def test_every_kind_of_step_sees_what_the_code_has_set_and_not_what_a_sibling_has(engine, code):
    assert engine.run(code()) == ["acme"] * 7
    eventually(lambda: calls == ["acme"])


def test_the_steps_of_a_run_see_its_caller_s_variables(engine):
    assert given(engine.run, everyone(), tenant="acme") == ["acme"] * 5
    assert engine.run(everyone()) == ["nobody"] * 5


def test_each_task_lends_its_own_values(engine):
    @action
    async def per_task() -> list[str]:
        async def ask_as(name: str, tag: int) -> str:
            tenant.set(name)
            return await who(tag)

        return [*await asyncio.gather(ask_as("a", 1), ask_as("b", 2)), await who()]

    assert engine.run(per_task()) == ["a", "b", "nobody"]


def test_concurrent_callers_on_the_engine_s_loop_do_not_mix(location):
    async def ask_as(engine, name):
        tenant.set(name)
        return await engine.arun(everyone())

    async def main():
        tenant.set("opener")
        async with Engine(location) as engine:
            names = [f"tenant {n}" for n in range(20)]
            assert await asyncio.gather(*(ask_as(engine, n) for n in names)) == [[n] * 5 for n in names]
            assert await (await engine.astart(everyone())) == ["nobody"] * 5

    asyncio.run(main())


def test_an_attempt_does_not_see_what_the_last_one_set(virtual):
    @action(retry=RetryPolicy(initial=0.001, max_attempts=3))
    async def flaky() -> str:
        calls.append((tenant.get(), request.get()))
        tenant.set("spoiled")
        request.set("spoiled")
        if step().attempt < 3:
            raise ConnectionError
        return "done"

    assert given(virtual.run, flaky(), tenant="acme") == "done"
    assert calls == [("acme", "none")] * 3


@flow
def after_a_day() -> Node[str]:
    return sleep(86_400).then(who())


def test_a_waiting_caller_s_variables_outlast_a_park(virtual):
    assert given(virtual.run, after_a_day(), tenant="acme") == "acme"


def test_a_run_that_a_step_starts_is_not_inside_that_step(engine):
    @action
    async def own_run_id() -> tuple[str, str]:
        return step().run_id, tenant.get()

    @action
    async def starter() -> tuple[str, str]:
        tenant.set("acme")
        return await engine.arun(own_run_id(), id="inner")

    assert engine.run(starter()) == ("inner", "acme")


def test_a_schedule_has_no_variables_of_whoever_made_it():
    def main():
        with TestEngine(propagate=[tenant]) as engine:
            engine.schedule("hourly", lambda _: who(len(tenant.get())), cron="0 * * * *")
            engine.advance(3600)
            [run] = engine.runs()
            return engine.handle(run.id).result()

    assert given(main, tenant="acme") == "nobody"


@action
async def record(what: str) -> None:
    calls.append((what, tenant.get()))


@flow
def second_round() -> Node[str]:
    return who()


@flow
def first_round() -> Node[str]:
    return record("round").then(sleep(86_400)).then(second_round.to())


@action
async def family() -> list[str]:
    before = await first_round.child()
    tenant.set("branch")
    return [before, await after_a_day.child(), await second_round.child()]


@pytest.mark.slow
def test_propagated_variables_survive_a_crash_at_any_commit():
    for engine in TestEngine.crashing_at_every_commit(propagate=[tenant]):
        handle = given(engine.start, family(), tenant="acme")
        assert handle.result() == ["acme", "branch", "branch"]


@flow
def booked() -> Node[None]:
    return record("book child").undo(record("unbook child"))


@action
async def trip() -> None:
    await record("book").undo(record("unbook"))
    tenant.set("hotel")
    await record("book more").undo(record("unbook more"))
    tenant.set("airline")
    await booked.child()
    await sleep(86_400)
    await fail(ValueError("no seats"))


def test_an_undo_sees_the_values_of_the_place_that_armed_it():
    with TestEngine(propagate=[tenant]) as engine, pytest.raises(ValueError, match="no seats"):
        given(engine.start, trip(), tenant="acme").result()
    assert calls[3:] == [("unbook child", "airline"), ("unbook more", "hotel"), ("unbook", "acme")]


@flow
def approved() -> Node[str]:
    return wait_for("go", str).then(who())


def test_another_process_gets_the_variables_back(location, tmp_path):
    if location == ":memory:":
        location = tmp_path / "journal"
    with Engine(location, propagate=[tenant], worker=False) as engine:
        handle = given(engine.start, approved(), tenant="acme")
        engine.signal(handle.id, "go", "yes")
        source = f"""
            import sys
            from flowkit import Engine
            from {__name__} import approved, tenant

            tenant.set("the worker's own")
            Engine(sys.argv[1], flows=[approved], propagate=[tenant]).serve()
        """
        with python(source, location):
            assert handle.result(timeout=60) == "acme"


def test_a_worker_that_lacks_a_variable_leaves_the_run_to_one_that_has_it(open_engine):
    starter = open_engine(propagate=[tenant], worker=False)
    handle = given(starter.start, record("work"), tenant="acme")
    open_engine(flows=[record])
    with pytest.raises(Stuck, match=r"context variable 'tenant'.*propagate="):
        parked(handle, "plan_changed").result()
    assert calls == []
    open_engine(flows=[record], propagate=[tenant])
    parked(handle, "completed")
    assert calls == [("work", "acme")]


def test_a_variable_that_was_unset_stays_so_for_a_caller_who_joins(open_engine):
    starter = open_engine(propagate=[Incidental(tenant)], worker=False)
    starter.start(who(), id="one")
    engine = open_engine(propagate=[Incidental(tenant)])
    assert given(lambda: engine.run(who(), id="one"), tenant="acme") == "nobody"


class Plan(enum.StrEnum):
    FREE = "free"


@dataclass(frozen=True)
class Account:
    id: uuid.UUID
    plan: Plan


@pytest.mark.parametrize(
    "value",
    [
        None,
        (1, "a"),
        {1: {"b"}},
        {"$": "tuple", "value": []},
        Account(uuid.UUID(int=7), Plan.FREE),
        datetime(2026, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")),
        Secret.env("KEY"),
    ],
    ids=repr,
)
def test_a_value_keeps_its_meaning(value):
    @action
    async def shown() -> str:
        await sleep(86_400)
        return repr(tenant.get())

    with TestEngine(propagate=[tenant]) as engine:
        assert given(engine.start, shown(), tenant=value).result() == repr(value)


def test_a_value_that_cannot_be_stored_is_refused_before_the_run(monkeypatch):
    monkeypatch.setenv("TENANT_KEY", "tk-9f27c1d04be6a853")
    revealed = Secret.env("TENANT_KEY").reveal()
    with TestEngine(propagate=[tenant]) as engine:
        for value, why in (
            (object(), "no stored form"),
            ({"key": revealed}, "secret"),
            ("x" * 70_000, "limit"),
        ):
            with pytest.raises(InvalidValue, match=f"context variable 'tenant'.*{why}"):
                given(engine.start, who(), tenant=value)
        assert engine.runs() == []


@pytest.mark.parametrize("node", [lambda: booked.child(), lambda: record("do").undo(record("undo"))])
def test_a_value_that_cannot_be_stored_is_refused_before_a_child_or_undoable_work(node):
    @action(name="spoils")
    async def spoils() -> None:
        tenant.set(object())
        await node()

    with TestEngine(propagate=[tenant]) as engine, pytest.raises(InvalidValue, match="'tenant'"):
        engine.run(spoils())
    assert calls == []


@pytest.mark.parametrize(
    ("propagate", "message"),
    [
        ([tenant, ContextVar("tenant")], "two variables named 'tenant'"),
        (tenant, r"write \[...\] around"),
        (["tenant"], "list of ContextVars"),
        ([Incidental("tenant")], "takes a ContextVar"),
    ],
)
def test_a_bad_list_is_refused(propagate, message):
    with pytest.raises(DeclarationError, match=message):
        Engine(":memory:", propagate=propagate)


def test_only_an_incidental_variable_may_differ_when_a_run_is_joined():
    with TestEngine(propagate=[tenant, Incidental(request)]) as engine:

        def join():
            return engine.run(who(), id="one")

        assert given(join, tenant="acme", request="1") == "acme"
        assert given(join, tenant="acme", request="2") == given(join) == "acme"
        with pytest.raises(IdentityConflict, match=r'tenant="acme".*tenant="other".*Incidental'):
            given(join, tenant="other")


def test_tenants_share_neither_derived_ids_nor_cached_results():
    @action(cache=True)
    async def report() -> str:
        calls.append(tenant.get())
        return tenant.get()

    for ids in ("derived", "fresh"):
        calls.clear()
        with TestEngine(propagate=[tenant, Incidental(request)], ids=ids) as engine:
            asked = [("a", "1"), ("b", "2"), ("a", "3")]
            assert [given(engine.run, report(), tenant=t, request=r) for t, r in asked] == ["a", "b", "a"]
        assert calls == ["a", "b"]


def test_a_task_that_a_finalizer_starts_is_no_part_of_the_code_that_was_running(engine):
    """The model SDKs close a forgotten client so. To set a variable there can crash Python 3.11."""

    async def close():
        return len(copy_context())

    class Client:
        def __del__(self):
            closing.append(asyncio.get_running_loop().create_task(close()))

    @action
    async def collecting() -> int:
        client = Client()
        client.itself = client
        del client
        gc.collect()
        return await closing[0]

    closing = []
    assert engine.run(collecting()) == 0
