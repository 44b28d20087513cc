"""Actions that write to your own database exactly once: `@Database(engine).action`."""

import asyncio
import inspect
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

import flowkit
from flowkit import Action, DeclarationError, Defect, Refused, RunNotFound
from flowkit.extending import ActionOptions
from journal import Duration
from journal.common.extras import needs_extra

try:
    import sqlalchemy as sql
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_sessionmaker
except ImportError as error:
    raise ModuleNotFoundError(needs_extra("Database", "sqlalchemy"), name=error.name) from error

from sqlalchemy.orm import sessionmaker
from sqlalchemy.pool import SingletonThreadPool, StaticPool
from sqlalchemy.util import await_, greenlet_spawn

from flowkit.integrations.sqlalchemy_steps import (
    TRANSACTION_ENDED,
    AsyncCommitRecords,
    Attempt,
    CommitRecords,
    StepTable,
)

__all__ = ["Database"]

P = ParamSpec("P")
T = TypeVar("T")

_REFUSED_OPTIONS = {"cache", "idempotency_key", "process", "tier", "transactional"}


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, P], Awaitable[T]], /) -> Action[P, T]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, P], T], /) -> Action[P, T]: ...


class Database:
    """An application's database, on SQLite or PostgreSQL. Making one does not connect.

    Args:
        bind: An engine, or a `sessionmaker` that is bound to one, synchronous or not.
        table: The table that has a row for each step that has committed. It is created if it is missing.
        metadata: Yours, if your migrations are to create the table. Its schema is the table's.
    """

    def __init__(
        self,
        bind: "sql.Engine | AsyncEngine | sessionmaker[Any] | async_sessionmaker[Any]",
        *,
        table: str = "flowkit_steps",
        metadata: sql.MetaData | None = None,
    ) -> None:
        if isinstance(bind, sql.Engine):
            bind = sessionmaker(bind)
        elif isinstance(bind, AsyncEngine):
            bind = async_sessionmaker(bind, expire_on_commit=False)
        options = bind.kw if isinstance(bind, sessionmaker | async_sessionmaker) else {}
        engine = options.get("bind")
        if not isinstance(engine, sql.Engine | AsyncEngine) or options.get("binds"):
            raise DeclarationError("Database takes a SQLAlchemy engine, or a sessionmaker bound to just one")
        self._sessions = bind
        self._async_engine = engine if isinstance(engine, AsyncEngine) else None
        self._engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
        if self._engine.name not in ("sqlite", "postgresql"):
            raise DeclarationError(f"Database works on SQLite and PostgreSQL, and not on {self._engine.name}")
        if isinstance(self._engine.pool, SingletonThreadPool | StaticPool):
            raise DeclarationError("each step needs a connection of its own: use a file, with the usual pool")
        self.table = sql.Table(
            table,
            sql.MetaData() if metadata is None else metadata,
            sql.Column("key", sql.String(32), primary_key=True),
            sql.Column("started_at", sql.BigInteger, nullable=False),
            sql.Column("run", sql.Text),
            sql.Column("result", sql.Text),
            keep_existing=True,
        )

    @overload
    def action(self, fn: Callable[Concatenate[Any, P], Awaitable[T]], /) -> Action[P, T]: ...
    @overload
    def action(self, fn: Callable[Concatenate[Any, P], T], /) -> Action[P, T]: ...
    @overload
    def action(self, /, *, name: str | None = None, **options: Unpack[ActionOptions]) -> _Decorator: ...
    def action(self, fn: Any = None, /, *, name: str | None = None, **options: Unpack[ActionOptions]) -> Any:
        """Declare an irreversible action whose first parameter is a session, which callers leave out."""
        if fn is None:
            return partial(self.action, name=name, **options)
        if refused := _REFUSED_OPTIONS & options.keys():
            raise DeclarationError(f"a database's action takes no {min(refused)}=: leave it out")
        options |= ActionOptions(tier="irreversible", idempotency_key=_new_key)
        return flowkit.action(name=name, **options)(self._wrap(fn))

    def prune(self, *engines: flowkit.Engine, before: Duration = timedelta(days=7)) -> int:
        """Drop the results of runs that are in none of these engines' journals, and delete old rows.

        A row whose result a journal may still need is kept. Returns how many were deleted.
        """
        if self._async_engine is not None:
            raise Refused("invalid_call", "this database is async: write `await database.aprune(...)`")
        return self._prune(engines, before)

    async def aprune(self, *engines: flowkit.Engine, before: Duration = timedelta(days=7)) -> int:
        """Like `prune`, without blocking the event loop."""
        run: Any = asyncio.to_thread if self._async_engine is None else greenlet_spawn
        return int(await run(self._prune, engines, before))

    def _wrap(self, fn: Any) -> Callable[..., Any]:
        name, signature = getattr(fn, "__name__", repr(fn)), inspect.signature(fn)
        parameters = list(signature.parameters.values())
        at = 1 if parameters and parameters[0].name in ("self", "cls") else 0
        kind = parameters[at] if parameters[at:] else None
        if kind is None or not (kind.name == "session" or "Session" in str(kind.annotation)):
            raise DeclarationError(f"{name} must take a session first, as in `def {name}(session: Session)`")
        if inspect.iscoroutinefunction(fn) != (self._async_engine is not None):
            needed = "`async def`" if self._async_engine else "a plain `def`"
            raise DeclarationError(f"{name} must be {needed}, to match the engine of its database")
        begin = self._begin

        @wraps(fn)
        def write(*given: Any, **named: Any) -> Any:
            return begin(lambda session: fn(*given[:at], session, *given[at:], **named)).run()

        @wraps(fn)
        async def awrite(*given: Any, **named: Any) -> Any:
            return await begin(lambda session: fn(*given[:at], session, *given[at:], **named)).arun()

        wrapper: Any = awrite if self._async_engine else write
        wrapper.__name__ = name if hasattr(fn, "__name__") else "<lambda>"
        wrapper.__signature__ = signature.replace(parameters=parameters[:at] + parameters[at + 1 :])
        records = CommitRecords(StepTable(self._engine, self.table, self._pause))
        wrapper.commit_records = AsyncCommitRecords(records) if self._async_engine else records
        return wrapper  # type: ignore[no-any-return]

    def _begin(self, code: Callable[[Any], Any]) -> Attempt:
        return Attempt(StepTable(self._engine, self.table, self._pause), partial(self._call, code))

    def _call(self, code: Callable[[Any], Any], connection: sql.Connection, keep: Callable[[Any], T]) -> T:
        """Call an action's code. What its session commits or rolls back is only a savepoint."""
        bind = AsyncConnection(self._async_engine, connection) if self._async_engine else connection
        given = self._sessions(bind=bind, join_transaction_mode="create_savepoint")
        transaction = connection.get_transaction()
        with given.sync_session if isinstance(given, AsyncSession) else given as session:
            value = await_(code(given)) if self._async_engine else code(given)
            if connection.get_transaction() is not transaction:
                raise Defect(TRANSACTION_ENDED)
            session.flush()  # A result may hold the ids that this assigns.
            kept = keep(value)
            session.commit()
            return kept

    def _pause(self, seconds: float) -> None:
        if self._async_engine:
            await_(asyncio.sleep(seconds))
        else:
            time.sleep(seconds)

    def _prune(self, engines: tuple[flowkit.Engine, ...], before: Duration) -> int:
        if not engines or not all(isinstance(each, flowkit.Engine) for each in engines):
            raise Refused("invalid_call", "prune takes an Engine for each journal whose steps write here")
        age = before.total_seconds() if isinstance(before, timedelta) else before
        if type(age) not in (int, float) or not 0 <= age < 1e12:
            raise Refused("invalid_age", f"before is a timedelta or seconds, from 0, not {before!r}")
        cutoff = min(each.journal.clock.now() for each in engines) - round(age * 1000)
        rows, column = StepTable(self._engine, self.table, self._pause), self.table.c
        with self._engine.connect() as connection:
            if not rows.exist(connection):
                return 0
            held = connection.execute(sql.select(column.key, column.run).where(column.run.is_not(None))).all()
        for key, run in held:
            if not any(_has_run(each, run) for each in engines):
                rows.drop_result(key)
        return rows.change(self.table.delete().where(column.run.is_(None), column.started_at <= cutoff))


def _new_key(*_arguments: object, **_named: object) -> str:
    """A step keeps the key that it was first started with, and one that is run anew gets another."""
    return uuid.uuid4().hex


def _has_run(engine: flowkit.Engine, run: str) -> bool:
    with suppress(RunNotFound):
        return bool(engine.handle(run))
    return False
