"""Opens a schema. It checks what the schema holds, and only then makes a journal in one that is new."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from journal.core.store import SCHEMA, Session, Store
from journal.errors import BadStatement, Foreign, JournalError, LockTimeout, Missing, Unavailable
from journal.stores.postgres.address import Address
from journal.stores.postgres.connection import Dropped
from journal.stores.postgres.pool import lock_timeout
from journal.stores.postgres.store import COMMIT_MARKERS, PostgresStore
from journal.stores.postgres.tables import missing_identities

_WRITING_MODES = ("create", "write")
_COPY_TIMEOUT = 30
_BRIEF_WAIT_SECONDS = 0.1


def open_postgres(url: str, *, mode: str = "create", durability: str = "full", timeout: float = 30) -> Store:
    """Open the store at a URL. See `Journal` and `open_store` for the options."""
    return _open(Address.of(url, writes=mode in _WRITING_MODES), mode, durability, timeout)


@contextmanager
def new_schema(url: str) -> Iterator[Store]:
    """Give an empty store in a schema of its own, which gets the URL's name only if the block ends well."""
    address = Address.of(url)
    draft = replace(address, schema=f"partial_{os.urandom(8).hex()}")
    taken = Unavailable(f"the schema of {address.location} already exists: drop it, or name another")
    with closing(_connect(address, "full", _COPY_TIMEOUT)) as target:
        if _exists(target, address):
            raise taken
        try:
            with closing(_open(draft, "create", "full", _COPY_TIMEOUT)) as store:
                yield store
            try:
                target.pool.run([f'ALTER SCHEMA {draft.schema} RENAME TO "{address.schema}"'], _COPY_TIMEOUT)
            except BadStatement:  # The rename also fails if it succeeded and was repeated after a drop.
                if _exists(target, draft):
                    raise taken from None
        except BaseException:
            with suppress(JournalError):
                target.pool.run([f"DROP SCHEMA IF EXISTS {draft.schema} CASCADE"], 0)
            raise


def _open(address: Address, mode: str, durability: str, timeout: float) -> PostgresStore:
    store = _connect(address, durability, timeout)
    try:
        with closing(store.begin_read()) as session:
            [(encoding, is_published)] = session.execute(
                "SELECT current_setting('server_encoding'), EXISTS (SELECT FROM pg_publication)"
            )
            is_new = _is_new(_tables_in(session, address), address)
            upgrades = missing_identities(session) if mode in _WRITING_MODES and not is_new else []
        if encoding != "UTF8":
            raise Unavailable(
                f"{address.location} has the encoding {encoding}: use a database made with UTF8"
            )
        if is_new and mode != "create":
            raise Missing(f"{address.location} does not exist: check its database and its `?schema=`")
        if is_new:
            _create(store, address, timeout)
        # Each waits for open snapshots, and holds up new ones. Without a publication, a later open will do.
        wait = f"SET LOCAL lock_timeout = {lock_timeout(timeout if is_published else _BRIEF_WAIT_SECONDS)}"
        with suppress(LockTimeout):
            for upgrade in upgrades:
                store.pool.run([wait, upgrade], timeout)
    except BaseException:
        store.close()
        raise
    store.has_head = mode != "salvage"
    return store


def _connect(address: Address, durability: str, timeout: float) -> PostgresStore:
    """Connect without retrying. A server that is absent at the start is more likely a wrong URL."""
    store = PostgresStore(address, durability=durability, timeout=timeout)
    try:
        store.pool.release(store.pool.connect(timeout))
    except Dropped as dropped:
        raise Unavailable(
            f"{address.location} cannot be opened ({dropped}): check the URL and the server"
        ) from None
    return store


def _create(store: PostgresStore, address: Address, timeout: float) -> None:
    with closing(store.begin_write(timeout)) as session:
        tables = _tables_in(session, address)
        if _is_new(tables, address):
            if tables is None:  # Even IF NOT EXISTS needs a right that a schema's owner may lack.
                session.create(f'CREATE SCHEMA "{address.schema}"')
            for statement in (*SCHEMA, COMMIT_MARKERS):
                session.create(statement.format(position_type="BIGINT"))
            session.commit(())


def _tables_in(session: Session, address: Address) -> set[str] | None:
    """Return the names of the schema's tables, or `None` if there is no such schema."""
    rows = session.execute(
        "SELECT relname, has_schema_privilege(n.oid, 'USAGE') FROM pg_namespace n "
        "LEFT JOIN pg_class ON relnamespace = n.oid WHERE nspname = ?",
        (address.schema,),
    )
    if rows and not rows[0][1]:
        raise Unavailable(f"this role may not use the schema of {address.location}: grant it USAGE")
    return {name for name, _ in rows if name} if rows else None


def _exists(store: PostgresStore, address: Address) -> bool:
    with closing(store.begin_read()) as session:
        return _tables_in(session, address) is not None


def _is_new(tables: set[str] | None, address: Address) -> bool:
    if tables and not tables & {"journal_head", "journal_projections"}:
        raise Foreign(f"{address.location} holds another program's tables: name a schema with `?schema=`")
    return not tables
