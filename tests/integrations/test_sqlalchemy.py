"""Actions that write to an application's database: synchronous and not, on SQLite and PostgreSQL."""

import asyncio
import os
import signal
import threading
import time
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace

import pytest
import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker
from sqlalchemy.util import await_

from flowkit import (
    Cancelled,
    DeclarationError,
    Defect,
    Engine,
    Node,
    Observer,
    Refused,
    RetryPolicy,
    Secret,
    StepTimeout,
    Stuck,
    action,
    each,
    fail,
    flow,
    gather,
    prune,
    race,
    step,
    wait_for,
)
from flowkit.errors import DeadlineExceeded, InvalidValue
from flowkit.integrations.sqlalchemy import Database
from flowkit.testing import TestEngine
from journal import ManualClock
from tools.harness.processes import PATIENCE, eventually, output_of, python


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


@dataclass
class Receipt:
    id: int
    amount: Decimal


def add(session, text):
    session.add(entry := Entry(text=text))
    session.flush()
    return Receipt(entry.id, Decimal("1.50"))


def open_app(url, is_async, body=add, *, engine_options=None, **options):
    """Return a database and its action `write`, whose code is `body` with a synchronous session."""
    if is_async:
        bind = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), **engine_options or {})
        database = Database(bind)

        @database.action(name="write", **options)
        async def write(session: AsyncSession, text: str) -> Receipt:
            return await session.run_sync(body, text)
    else:
        database = Database(bind := sql.create_engine(url, **engine_options or {}))

        @database.action(name="write", **options)
        def write(session: Session, text: str) -> Receipt:
            return body(session, text)

    return SimpleNamespace(database=database, write=write, bind=bind, core=getattr(bind, "sync_engine", bind))


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/app.db"
    else:
        server, _, schema = request.getfixturevalue("postgres_location").rpartition("schema=")
        schema += "_app"  # The journal may be in the other.
        url = f"{server.replace('postgresql:', 'postgresql+psycopg:')}options=-csearch_path%3D{schema}"
        execute(url, f"CREATE SCHEMA {schema}")
    Base.metadata.create_all(sql.create_engine(url, poolclass=sql.NullPool))
    return url


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param


@pytest.fixture
def app(url, is_async):
    """Opens the application. Without a pool, its connections belong to no one engine's loop."""

    def app(body=add, engine_options=None, **options):
        engine_options = {"poolclass": sql.NullPool, **(engine_options or {})}
        return open_app(url, is_async, body, engine_options=engine_options, **options)

    return app


def execute(url, statement):
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalars().all() if result.returns_rows else None


def entries(url):
    return execute(url, "SELECT text FROM entries ORDER BY id")


def results(url):
    return execute(url, "SELECT result FROM flowkit_steps")


def label_of_write(handle):
    return next(each.name for each in handle.steps() if each.action == "write")


def wait_until(condition, is_async):
    if is_async:
        await_(asyncio.to_thread(eventually, condition))
    else:
        eventually(condition)


def around_commit(app, function):
    """Have `function(commit, connection)` make the first commit of an action's own writes."""
    commit, pending = app.core.dialect.do_commit, [function]

    @sql.event.listens_for(app.core, "before_cursor_execute")
    def note(connection, cursor, statement, *_):
        if statement.startswith("UPDATE flowkit_steps") and pending:
            app.core.dialect.do_commit = intercept

    def intercept(connection):
        app.core.dialect.do_commit = commit
        pending.pop()(commit, connection)


def kill_a_worker(url, is_async, location, when="after", node='app.write("once")'):
    """Start the run `a`, in a worker that is killed just before or just after the database's commit."""
    source = f"""
        import os, signal
        from flowkit import Engine
        from {__name__} import around_commit, open_app, undoable

        def die(commit, connection):
            if {when!r} == "after":
                commit(connection)
            os.kill(os.getpid(), signal.SIGKILL)

        around_commit(app := open_app({url!r}, {is_async}), die)
        Engine({location!r}).run({node}, id="a")
    """
    with python(source) as worker:
        assert worker.wait(PATIENCE) == -signal.SIGKILL


# Exactly once


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.slow
def test_a_kill_on_either_side_of_the_commit_leaves_one_write(app, url, is_async, location, when):
    kill_a_worker(url, is_async, location, when)
    assert entries(url) == ["once"] * (when == "after")
    with Engine(location) as engine:
        receipt = engine.run(app().write("once"), id="a")
    assert receipt == Receipt(*execute(url, "SELECT id FROM entries"), Decimal("1.50"))
    assert entries(url) == ["once"]
    assert results(url) == [None]


def test_a_crash_at_any_commit_of_the_journal_leaves_one_write(app, url):
    write, runs = app().write, 0
    for engine in TestEngine.crashing_at_every_commit(fakes={write: write.fn}):
        engine.run(write("once"), id="a")  # Each journal has the same id, input and times.
        runs += 1
        assert len(entries(url)) == runs
    assert runs > 2


@pytest.mark.slow
def test_a_worker_that_has_lost_its_lease_adds_no_second_write(app, url, is_async, location):
    source = f"""
        import asyncio, signal, threading
        from flowkit import Engine
        from {__name__} import around_commit, open_app, wait_until

        def stop():  # On the loop, which then cannot be in the middle of a write to the journal.
            print("stalling")
            signal.raise_signal(signal.SIGSTOP)
            has_stalled.set()

        def stall(commit, connection):
            loop.call_soon_threadsafe(stop)
            wait_until(has_stalled.is_set, {is_async})
            commit(connection)

        async def main():
            async with Engine({location!r}, lease=0.5) as engine:
                print((await engine.arun(app.write("once"), id="a")).id)

        has_stalled, loop = threading.Event(), asyncio.new_event_loop()
        around_commit(app := open_app({url!r}, {is_async}), stall)
        loop.run_until_complete(main())
    """
    second, has_begun = app(lambda *_: pytest.fail("it ran again")), threading.Event()
    sql.event.listen(second.core, "begin", lambda _: has_begun.set())
    with python(source) as first:
        assert first.stdout.readline() == "stalling\n"
        with Engine(location, flows=[second.write]) as engine:
            assert has_begun.wait(PATIENCE)
            first.send_signal(signal.SIGCONT)
            assert engine.handle("a").result().id == int(first.stdout.readline())
    assert entries(url) == ["once"]


def test_a_step_that_is_run_anew_writes_again(app, url, engine):
    handle = engine.start(app().write("again"))
    first = handle.result()
    handle.retry(from_step="write")
    assert handle.result().id != first.id
    assert entries(url) == ["again", "again"]


@pytest.mark.slow
def test_many_steps_make_the_table_and_write_at_once(url, is_async, location):
    if "sqlite" in url:
        execute(url, "PRAGMA journal_mode = WAL")
    app = open_app(
        url, is_async, engine_options={"connect_args": {"timeout": 0.01} if "sqlite" in url else {}}
    )

    @flow
    def many() -> Node[list[Receipt]]:
        return each([str(number) for number in range(40)], app.write)

    async def main():
        async with Engine(location) as engine:
            await engine.arun(many())
        await app.bind.dispose() if is_async else app.bind.dispose()

    asyncio.run(main())
    assert sorted(map(int, entries(url))) == list(range(40))
    assert results(url) == [None] * 40


# What the code does with its session


def test_the_session_s_own_commits_and_rollbacks_are_savepoints(app, url, engine):
    def body(session, text):
        with session.begin():
            first = add(session, "kept")
        add(session, "taken back")
        session.rollback()
        with pytest.raises(IntegrityError), session.begin_nested():
            session.execute(sql.insert(Entry).values(id=first.id, text="twice"))
        session.commit()
        session.add(Entry(text=text))
        if step().attempt == 1:
            session.commit()
            raise ConnectionError
        return first

    engine.run(app(body, retry=RetryPolicy(max_attempts=2, initial=0.001)).write("last"))
    assert entries(url) == ["kept", "last"]


@pytest.mark.parametrize("how", ["commit", "rollback"])
def test_ending_the_transaction_beneath_the_session_writes_nothing(app, url, engine, how):
    def body(session, text):
        receipt = add(session, text)
        getattr(session.connection(), how)()
        return receipt

    with pytest.raises(Defect, match=rf"beneath its session: use `session.{how}\(\)`"):
        engine.run(app(body).write("lost"))
    assert entries(url) == results(url) == []


@pytest.mark.parametrize(
    "result", [lambda: "text", lambda: Receipt(int(Secret.env("PIN").reveal()), Decimal())]
)
def test_a_result_that_cannot_be_stored_rolls_back(app, url, engine, monkeypatch, result):
    monkeypatch.setenv("PIN", "830465192736450918")
    with pytest.raises(InvalidValue, match="the result of write"):
        engine.run(app(lambda session, text: add(session, text) and result()).write("lost"))
    assert entries(url) == results(url) == []


def test_an_engine_in_autocommit_never_commits_half_a_step(app, url, engine):
    def body(session, text):
        add(session, text)
        session.execute(sql.text("CREATE TABLE half (id INTEGER)"))
        raise ConnectionError

    with pytest.raises(ConnectionError if "sqlite" in url else Defect):
        engine.run(app(body, {"isolation_level": "AUTOCOMMIT"}).write("lost"))
    assert entries(url) == []
    execute(url, "CREATE TABLE half (id INTEGER)")


def test_methods_sessionmakers_and_sqlite_s_own_begin_work(tmp_path, engine):
    bind = sql.create_engine(url := f"sqlite:///{tmp_path}/app.db", poolclass=sql.NullPool)
    sql.event.listen(bind, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
    sql.event.listen(bind, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    database = Database(
        sessionmaker(bind, info={"by": "maker"}), table="done", metadata=(own := sql.MetaData())
    )
    for metadata in (Base.metadata, own):
        metadata.create_all(bind)

    class Books:
        @database.action
        def write(self, session: Session, text: str) -> int:
            return add(session, f"{text} {session.info['by']}").id

    assert engine.run(Books().write("from")) == 1
    assert Books().write.fn("bare") == 2
    assert entries(url) == ["from maker", "bare maker"]
    assert len(execute(url, "SELECT key FROM done")) == 1


# A run that is stopped between a crash and the next worker


def undoable(app, style):
    """Return a flow or an action that writes, with an undo that takes the write back."""
    write = app.write

    @action(name="take_back")
    def take_back(receipt: Receipt) -> None:
        url = app.core.url.render_as_string(hide_password=False).replace("+aiosqlite", "")
        execute(url, f"DELETE FROM entries WHERE id = {receipt.id}")

    @flow(name="plan", deadline=3600)
    def plan() -> Node[Receipt]:
        return write("once").undo(take_back).then(write("later"))

    @action(name="inner")
    async def inner() -> None:
        await write("once").undo(take_back)
        await asyncio.Event().wait()  # Only an interruption ends this.

    @action(name="code")
    def code() -> None:
        inner().run()

    @action(name="arm")
    async def arm() -> None:
        await write("once").undo(take_back)
        await wait_for("never")

    @flow(name="plan_race")
    def plan_race() -> Node[None]:
        return race(arm(), wait_for("won")).then(fail(LookupError()))

    @action(name="code_race")
    async def code_race() -> None:
        await plan_race()

    @action(name="nothing")
    async def nothing() -> None:
        pass

    @action(name="tasks")
    async def tasks() -> None:
        async def late() -> None:
            await nothing()
            await asyncio.sleep(0.01)
            await each(["once"], lambda text: write(text).undo(take_back))

        async with asyncio.timeout(3600):
            await asyncio.gather(wait_for("never"), late())

    return {each.name: each for each in (plan, code, plan_race, code_race, tasks)}[style]


def take_down(app):
    """Refuse every new connection, until the function that this returns is called."""

    @sql.event.listens_for(app.core, "do_connect")
    def refuse(*_):
        raise app.core.dialect.loaded_dbapi.OperationalError("the server is down")

    return lambda: sql.event.remove(app.core, "do_connect", refuse)


def kill_an_undoable_run(url, is_async, location, style, when="after"):
    kill_a_worker(url, is_async, location, when, f"undoable(app, {style!r})()")
    assert entries(url) == ["once"] * (when == "after")


@pytest.mark.parametrize("style", ["plan", "code"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.slow
def test_a_cancel_after_a_kill_undoes_just_what_was_committed(app, url, is_async, location, style, when):
    kill_an_undoable_run(url, is_async, location, style, when)
    with Engine(location, worker=False) as client:
        client.handle("a").cancel()
    with Engine(location, flows=[undoable(app(lambda *_: pytest.fail("it ran again")), style)]) as engine:
        with pytest.raises(Cancelled):
            engine.handle("a").result(PATIENCE)
        completed = [each.action for each in engine.handle("a").steps() if each.status == "completed"]
    assert completed == ["write", "take_back"] * (when == "after")
    assert entries(url) == []
    assert "1.50" not in str(results(url))


@pytest.mark.parametrize("is_async", [False])
@pytest.mark.slow
def test_a_cancel_after_a_kill_finds_the_undo_in_concurrent_code(app, url, is_async, location):
    kill_an_undoable_run(url, is_async, location, "tasks")
    with Engine(location, worker=False) as client:
        client.handle("a").cancel()
    with Engine(location, flows=[undoable(app(), "tasks")]) as engine, pytest.raises(Cancelled):
        engine.handle("a").result(PATIENCE)
    assert entries(url) == []


@pytest.mark.slow
def test_a_cancel_of_a_run_that_no_worker_owns_waits_for_the_lookup(app, url, is_async, location):
    kill_an_undoable_run(url, is_async, location, "code")
    with Engine(location) as without_the_code:
        handle = without_the_code.handle("a")
        eventually(lambda: handle.status() == "pending")
        handle.cancel()
    with Engine(location, flows=[undoable(app(), "code")]) as engine, pytest.raises(Cancelled):
        engine.handle("a").result(PATIENCE)
    assert entries(url) == []


@pytest.mark.slow
def test_a_deadline_after_a_kill_undoes_what_was_committed(app, url, is_async, location):
    kill_an_undoable_run(url, is_async, location, "plan")
    clock = ManualClock(round(time.time() + 7200) * 1000)
    engine = Engine(location, flows=[undoable(app(), "plan")], clock=clock)
    with engine, pytest.raises(DeadlineExceeded):
        engine.handle("a").result(PATIENCE)
    assert entries(url) == []


@pytest.mark.parametrize("style", ["plan", "code"])
@pytest.mark.parametrize("verdict", ["rerun", "value"])
@pytest.mark.slow
def test_a_cancel_leaves_the_step_in_doubt_while_the_database_is_down(
    app, url, is_async, location, style, verdict
):
    kill_an_undoable_run(url, is_async, location, style)
    with Engine(location, worker=False) as client:
        client.handle("a").cancel()
    down = app()
    come_back = take_down(down)
    with Engine(location, flows=[undoable(down, style)]) as engine:
        handle = engine.handle("a")
        with pytest.raises(Stuck, match=r"in doubt.*the server is down"):
            handle.result(PATIENCE)
        label = label_of_write(handle)
        if verdict == "rerun":
            come_back()
            handle.settle(label, rerun=True)
        else:
            handle.settle(label, Receipt(1, Decimal("1.50")))
        with pytest.raises(Cancelled):
            handle.result(PATIENCE)
    assert entries(url) == []


@pytest.mark.parametrize("is_async", [False])
@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.slow
def test_observers_hear_once_of_a_step_that_was_looked_up(app, url, is_async, location, is_cancelled):
    heard = []

    class Attempts(Observer):
        def attempt_ended(self, attempt):
            heard.append((attempt.action, attempt.number, attempt.status))

    kill_an_undoable_run(url, is_async, location, "plan")
    if is_cancelled:
        with Engine(location, worker=False) as client:
            client.handle("a").cancel()
    with Engine(location, flows=[undoable(app(), "plan")], observers=[Attempts()]) as engine:
        eventually(lambda: engine.handle("a").status().ended)
    assert heard == [("write", 1, "completed"), ("take_back" if is_cancelled else "write", 1, "completed")]


def edited(style, write):
    """Return `undoable` after a deploy that has taken its write out. It still knows `write`, if given."""

    @action(name="other")
    def other() -> None:
        pytest.fail("a step was started")

    @flow(name="plan", deadline=3600)
    def plan() -> Node[None]:
        return other()

    @action(name="code")
    def code() -> None:
        other().run()

    return [{"plan": plan, "code": code}[style], *filter(None, [write])]


@pytest.mark.parametrize("is_async", [False])
@pytest.mark.parametrize("style", ["plan", "code"])
@pytest.mark.parametrize("order", ["cancel first", "deploy first", "action removed"])
@pytest.mark.slow
def test_a_cancel_under_code_that_has_lost_the_step_waits_for_the_old_code(
    app, url, is_async, location, style, order
):
    kill_an_undoable_run(url, is_async, location, style)
    if order != "deploy first":
        with Engine(location, worker=False) as client:
            client.handle("a").cancel()
    with Engine(location, flows=edited(style, order != "action removed" and app().write)) as engine:
        handle = engine.handle("a")
        if order == "deploy first":
            eventually(lambda: handle.status() == "plan_changed")
            handle.cancel()
        eventually(lambda: handle.status() in ("in_doubt", "cancelled"))
        with pytest.raises(Stuck, match="no code" if order == "action removed" else "no longer comes to"):
            handle.result(PATIENCE)
    assert entries(url) == ["once"]
    with Engine(location, flows=[undoable(app(), style)]) as engine:
        handle = engine.handle("a")
        handle.settle(label_of_write(handle), rerun=True)
        with pytest.raises(Cancelled):
            handle.result(PATIENCE)
    assert entries(url) == []


@pytest.mark.parametrize("is_async", [False])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.slow
def test_a_cancel_under_changed_code_ends_once_nothing_is_left_to_undo(app, url, is_async, location, when):
    kill_an_undoable_run(url, is_async, location, "code", when)
    with Engine(location, worker=False) as client:
        client.handle("a").cancel()
    with Engine(location, flows=edited("code", app().write)) as engine:
        handle = engine.handle("a")
        if when == "after":
            with pytest.raises(Stuck, match="undo it by hand"):
                handle.result(PATIENCE)
            handle.settle(label_of_write(handle), error=OSError("undone by hand"))
        with pytest.raises(Cancelled):
            handle.result(PATIENCE)


@pytest.mark.parametrize("is_async", [False])
@pytest.mark.slow
def test_adopting_a_plan_that_still_has_the_step_lets_the_cancel_undo_it(app, url, is_async, location):
    kill_an_undoable_run(url, is_async, location, "plan")
    with Engine(location, worker=False) as client:
        client.handle("a").cancel()
    write = app().write

    @action(name="take_back")
    def take_back(receipt: Receipt) -> None:
        execute(url, "DELETE FROM entries")

    @flow(name="plan", deadline=3600)
    def longer() -> Node[Receipt]:
        return write("once").undo(take_back).then(write("later")).then(write("last"))

    with Engine(location, flows=[longer]) as engine:
        handle = engine.handle("a")
        with pytest.raises(Stuck, match="in doubt"):
            handle.result(PATIENCE)
        handle.adopt()
        with pytest.raises(Cancelled):
            handle.result(PATIENCE)
    assert entries(url) == []


def stalling_worker(url, location):
    """Start the run `a` in a worker that stops before its step connects, and says when that has ended."""
    source = f"""
        import asyncio, signal, threading
        import sqlalchemy as sql
        from flowkit import Engine
        from {__name__} import open_app, undoable

        def stop():  # On the loop, which then cannot be in the middle of a write to the journal.
            print("stalling")
            signal.raise_signal(signal.SIGSTOP)
            has_stalled.set()
            has_ended.wait()  # The step goes on before its worker learns that it has lost the run.

        async def main():
            async with Engine({location!r}, lease=0.5) as engine:
                await engine.astart(undoable(app, "plan")(), id="a")
                await asyncio.to_thread(has_ended.wait)
                print("ended")

        has_stalled, has_ended, loop = threading.Event(), threading.Event(), asyncio.new_event_loop()
        app = open_app({url!r}, False)

        @sql.event.listens_for(app.core, "do_connect", once=True)
        def stall(*_):
            loop.call_soon_threadsafe(stop)
            has_stalled.wait()

        sql.event.listen(app.core, "checkin", lambda *_: has_ended.set())
        loop.run_until_complete(main())
    """
    return python(source)


@pytest.mark.parametrize("is_async", [False])
@pytest.mark.parametrize("how", ["cancel", "failure"])
@pytest.mark.parametrize("is_retried_first", [False, True])
@pytest.mark.slow
def test_a_stalled_worker_cannot_commit_for_a_run_that_has_ended(
    app, url, is_async, location, how, is_retried_first
):
    is_broken = True

    def body(session, text):
        if is_broken:
            raise LookupError
        return add(session, text)

    with stalling_worker(url, location) as first:
        assert first.stdout.readline() == "stalling\n"
        os.waitpid(first.pid, os.WUNTRACED)
        if how == "cancel":
            with Engine(location, worker=False) as client:
                client.handle("a").cancel()
        with Engine(location, flows=[undoable(app(body), "plan")]) as engine:
            handle = engine.handle("a")
            with pytest.raises(Cancelled if how == "cancel" else LookupError):
                handle.result(PATIENCE)
            if is_retried_first:  # A later start that rolls back must leave the first one shut out.
                handle.retry()
                with pytest.raises(LookupError):
                    handle.result(PATIENCE)
            first.send_signal(signal.SIGCONT)
            assert first.stdout.readline() == "ended\n"
            assert entries(url) == []
            first.kill()
            is_broken = False
            handle.retry()
            handle.result(PATIENCE)
    assert entries(url) == ["once", "later"]


@pytest.mark.slow
def test_a_step_that_a_cancel_found_uncommitted_writes_when_it_is_retried(app, url, is_async, location):
    kill_an_undoable_run(url, is_async, location, "plan", "before")
    with Engine(location, worker=False) as client:
        client.handle("a").cancel()
    with Engine(location, flows=[undoable(app(), "plan")]) as engine:
        handle = engine.handle("a")
        with pytest.raises(Cancelled):
            handle.result(PATIENCE)
        handle.retry()
        handle.result(PATIENCE)
    assert entries(url) == ["once", "later"]


def kill_the_loser_of_a_race(url, location, style):
    """Kill a worker after the commit of a step whose arm has lost its race meanwhile."""
    source = f"""
        import os, signal
        from flowkit import Engine
        from {__name__} import around_commit, eventually, open_app, undoable

        def die(commit, connection):
            engine.signal("a", "won", None)
            eventually(lambda: list(engine.journal.events(types=["flow.join.decided"])))
            commit(connection)
            os.kill(os.getpid(), signal.SIGKILL)

        around_commit(app := open_app({url!r}, False), die)
        (engine := Engine({location!r})).run(undoable(app, {style!r})(), id="a")
    """
    with python(source) as worker:
        assert worker.wait(PATIENCE) == -signal.SIGKILL
    assert entries(url) == ["once"]


@pytest.mark.parametrize("is_async", [False])
@pytest.mark.parametrize("style", ["plan_race", "code_race"])
@pytest.mark.parametrize("lost", ["before the kill", "after the kill"])
@pytest.mark.parametrize("is_down", [False, True], ids=["up", "down"])
@pytest.mark.slow
def test_a_commit_of_plain_code_that_lost_a_race_is_undone(
    app, url, is_async, location, style, lost, is_down
):
    if lost == "before the kill":
        kill_the_loser_of_a_race(url, location, style)
    else:
        kill_an_undoable_run(url, is_async, location, style)
        with Engine(location, worker=False) as client:
            client.signal("a", "won", None)
    opened = app()
    come_back = take_down(opened) if is_down else None
    with Engine(location, flows=[undoable(opened, style)]) as engine:
        handle = engine.handle("a")
        if come_back:
            eventually(lambda: handle.status() in ("in_doubt", "failed"))
            come_back()
            handle.settle(label_of_write(handle), rerun=True)
        with pytest.raises(LookupError):
            handle.result(PATIENCE)
    assert entries(url) == []


def failing_beside(app, style):
    """Return a flow or an action in which one step fails while another is in its commit."""
    undone = undoable(app, "plan")

    @action(name="boom")
    def boom() -> None:
        assert app.is_committing.wait(PATIENCE)
        raise LookupError

    @flow(name="both")
    def both() -> Node[object]:
        return gather(undone(), boom())

    @action(name="both_in_code")
    async def both_in_code() -> None:
        await both()

    return {"plan": both, "code": both_in_code}[style]


def kill_a_failing_run(url, is_async, location, style):
    source = f"""
        import os, signal, threading
        from flowkit import Engine
        from {__name__} import around_commit, failing_beside, open_app, wait_until

        def die(commit, connection):
            app.is_committing.set()
            wait_until(lambda: any(each.error for each in engine.handle("a").steps()), {is_async})
            commit(connection)
            os.kill(os.getpid(), signal.SIGKILL)

        around_commit(app := open_app({url!r}, {is_async}), die)
        app.is_committing = threading.Event()
        (engine := Engine({location!r})).run(failing_beside(app, {style!r})(), id="a")
    """
    with python(source) as worker:
        assert worker.wait(PATIENCE) == -signal.SIGKILL
    assert entries(url) == ["once"]


@pytest.mark.parametrize("style", ["plan", "code"])
@pytest.mark.slow
def test_a_kill_in_the_commit_of_a_run_that_is_failing_undoes_it(app, url, is_async, location, style):
    kill_a_failing_run(url, is_async, location, style)
    with Engine(location, flows=[failing_beside(app(), style)]) as engine, pytest.raises(LookupError):
        engine.handle("a").result(PATIENCE)
    assert entries(url) == []


@pytest.mark.parametrize("style", ["plan", "code"])
@pytest.mark.slow
def test_a_failing_run_stays_in_doubt_while_the_database_is_down(app, url, is_async, location, style):
    kill_a_failing_run(url, is_async, location, style)
    down = app()
    come_back = take_down(down)
    with Engine(location, flows=[failing_beside(down, style)]) as engine:
        handle = engine.handle("a")
        with pytest.raises(Stuck, match=r"in doubt.*the server is down"):
            handle.result(PATIENCE)
        come_back()
        handle.settle(label_of_write(handle), rerun=True)
        with pytest.raises(LookupError):
            handle.result(PATIENCE)
    assert entries(url) == []


# Commits that go wrong


@pytest.mark.parametrize("has_committed", [True, False])
def test_a_commit_whose_answer_is_lost_is_looked_up(app, url, engine, has_committed):
    def lose(commit, connection):
        if has_committed:
            commit(connection)
        connection.dbapi_connection.close()
        raise opened.core.dialect.loaded_dbapi.OperationalError("the connection is closed")

    around_commit(opened := app(), lose)
    if has_committed:
        assert engine.run(opened.write("once")).id == 1
    else:
        with pytest.raises(DBAPIError, match="the connection is closed"):
            engine.run(opened.write("once"))
    assert entries(url) == ["once"] * has_committed


def test_while_the_database_cannot_be_asked_the_step_is_in_doubt(app, url, engine, monkeypatch):
    monkeypatch.setattr("flowkit.integrations.sqlalchemy_steps._PAUSES_AFTER_A_LOST_COMMIT", (0, 0))
    opened, outage = app(), []

    @sql.event.listens_for(opened.core, "do_connect")
    def connect(*_):
        if outage:
            raise outage[0]

    def lose(commit, connection):
        commit(connection)
        outage.append(opened.core.dialect.loaded_dbapi.OperationalError("the server is down"))
        raise outage[0]

    around_commit(opened, lose)
    handle = engine.start(opened.write("once"))
    for reason in ("lost during its commit", "could not be asked"):
        with pytest.raises(Stuck, match=reason):
            handle.result()
        if reason == "could not be asked":
            outage.clear()
        handle.settle("write", rerun=True)
    assert handle.result().id == 1
    assert entries(url) == ["once"]


@pytest.mark.parametrize("how", ["timeout", "cancel"])
@pytest.mark.parametrize("is_committing", [False, True], ids=["in-the-code", "in-the-commit"])
def test_a_step_that_is_stopped_has_written_just_if_it_is_recorded(
    app, url, is_async, location, how, is_committing
):
    clock, is_there = ManualClock(1_000_000), threading.Event()

    def wait_to_be_stopped():
        is_there.set()
        running = step()
        wait_until(lambda: running.interrupted, is_async)

    def body(session, text):
        receipt = add(session, text)
        if not is_committing:
            wait_to_be_stopped()
        return receipt

    opened = app(body, timeout=100)
    around_commit(opened, lambda commit, connection: (wait_to_be_stopped(), commit(connection)))
    with Engine(location, clock=clock) as engine:
        handle = engine.start(opened.write("raced"))
        assert is_there.wait(PATIENCE)
        handle.cancel() if how == "cancel" else clock.set(1_100_000)
        if how == "timeout" and is_committing:
            assert handle.result().id == 1
        else:
            with pytest.raises(Cancelled if how == "cancel" else StepTimeout):
                handle.result()
        assert (handle.steps()[0].status == "completed") == is_committing
    assert entries(url) == ["raced"] * is_committing


# The table


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_without_the_right_to_make_the_table_it_says_what_to_run(app, url, engine):
    [schema] = execute(url, "SELECT current_schema()")
    execute(url, f"REVOKE CREATE ON SCHEMA {schema} FROM CURRENT_USER")
    write = app().write
    with pytest.raises(Defect, match="permission denied") as raised:
        engine.run(write("once"))
    statement = str(raised.value).split("`")[1]
    execute(url, f"GRANT CREATE ON SCHEMA {schema} TO CURRENT_USER; {statement}")
    execute(url, f"REVOKE CREATE ON SCHEMA {schema} FROM CURRENT_USER")
    engine.run(write("once"))
    assert entries(url) == ["once"]


@pytest.mark.slow
def test_pruning_keeps_what_a_run_needs_and_drops_what_has_left_the_journal(app, url, is_async, location):
    opened = app()

    def tidy(engine, **options):
        return asyncio.run(opened.database.aprune(engine, **options))

    with Engine(":memory:") as other:
        assert tidy(other) == 0
        other.run(opened.write("done"))
    kill_a_worker(url, is_async, location)
    with Engine(location, worker=False) as client:
        assert tidy(client) == 0
        assert tidy(client, before=0) == 1
        assert "1.50" in results(url)[0]
        client.handle("a").cancel()
    without_database = opened.write.implement(lambda text: None, override=True)  # It leaves the row alone.
    with Engine(location, implementations=[without_database]) as engine:
        with pytest.raises(Cancelled):
            engine.handle("a").result()
        assert prune(engine.journal, before=0).runs == 1
        assert tidy(engine) == 0
        assert results(url) == execute(url, "SELECT run FROM flowkit_steps") == [None]
        for bad in (-1, "7d", float("nan")):
            with pytest.raises(Refused, match="before is"):
                tidy(engine, before=bad)


@pytest.mark.slow
def test_a_step_whose_result_was_dropped_is_not_repeated(app, url, is_async, location):
    kill_a_worker(url, is_async, location)
    execute(url, "UPDATE flowkit_steps SET run = NULL, result = NULL")
    with Engine(location) as engine, pytest.raises(Stuck, match="it has committed"):
        engine.run(app().write("once"), id="a")
    assert entries(url) == ["once"]


# Mistakes


def test_mistakes_are_refused_as_they_are_declared(tmp_path):
    database = Database(sql.create_engine(f"sqlite:///{tmp_path}/app.db"))

    def forgets(text: str) -> None: ...
    async def awaits(session: AsyncSession) -> None: ...

    for mistake, message in [
        (lambda: Database("sqlite:///app.db"), "takes a SQLAlchemy engine"),
        (lambda: Database(sessionmaker()), "bound to just one"),
        (lambda: Database(sql.create_engine("sqlite://")), "a connection of its own"),
        (lambda: database.action(forgets), "must take a session first"),
        (lambda: database.action(awaits), "must be a plain `def`"),
        (lambda: database.action(add, process=True), "takes no process="),
    ]:
        with pytest.raises(DeclarationError, match=message):
            mistake()
    with pytest.raises(Refused, match="an Engine for each journal"):
        database.prune()


def test_a_missing_extra_is_named():
    source = """
        import sys
        sys.modules["sqlalchemy"] = None
        try:
            import flowkit.integrations.sqlalchemy
        except ImportError as error:
            print(error)
    """
    assert output_of(source).startswith("Database needs the extra `sqlalchemy`: run ")
