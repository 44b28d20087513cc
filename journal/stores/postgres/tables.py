"""Looking after whole tables: their replica identity, their access, their attachments and dead rows."""

import re
from collections.abc import Sequence

from journal.core.statements import code_of
from journal.core.store import Session
from journal.stores.additions import Attachment

IN_OUR_SCHEMA = "relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())"

_OWNED = f"FROM pg_class c WHERE {IN_OUR_SCHEMA} AND relkind = 'r' AND pg_has_role(relowner, 'USAGE')"
_NEW_TABLE = re.compile(r"\s*create\s+table\s+(?:if\s+not\s+exists\s+)?([^\s(]+)")

# Each row is a statement, after its place in the order and the column that it needs, if any.
_ACCESS = """
WITH model AS (
    SELECT c.*, name, c.relname = name AS is_old, coalesce(relacl, acldefault('r', relowner)) AS acl
    FROM CAST(? AS TEXT) AS name, pg_class c
    WHERE c.oid = coalesce(to_regclass(format('%I.%I', current_schema(), name)), 'events'::regclass)
), roles AS (SELECT oid, quote_ident(rolname) AS role FROM pg_roles UNION ALL SELECT 0, 'PUBLIC')
SELECT 1, NULL, format('ALTER TABLE %I OWNER TO %s', name, relowner::regrole) FROM model
    WHERE is_old OR pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relowner, relnamespace, 'CREATE')
UNION ALL SELECT 2, NULL, format('REVOKE ALL ON %I FROM %s', name, role)
    FROM model, pg_default_acl, aclexplode(defaclacl) JOIN roles ON roles.oid = grantee WHERE is_old
    GROUP BY name, role
UNION ALL SELECT 3, attname, format('GRANT %s %s ON %I TO %s %s', privilege_type,
        '(' || quote_ident(attname) || ')', name, role, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
    FROM model, LATERAL (
        SELECT NULL, acl
        UNION ALL SELECT attname, attacl FROM pg_attribute WHERE attrelid = model.oid AND is_old
    ) AS granted (attname, items), aclexplode(items) JOIN roles ON roles.oid = grantee
UNION ALL SELECT 4, NULL, format('CREATE POLICY %I ON %I AS %s FOR %s TO %s %s %s', policyname, name,
        permissive, cmd, (SELECT string_agg(quote_ident(role), ', ') FROM unnest(p.roles) AS role),
        'USING (' || qual || ')', 'WITH CHECK (' || with_check || ')')
    FROM model JOIN pg_policies p ON schemaname = current_schema() AND tablename = name
UNION ALL SELECT 5, NULL, format('ALTER TABLE %I %s ROW LEVEL SECURITY', name, verb)
    FROM model, LATERAL (VALUES ('ENABLE', relrowsecurity), ('FORCE', relforcerowsecurity)) f (verb, is_set)
    WHERE is_old AND is_set
ORDER BY 1
"""

REPLICATION = ("replica identity", "publication")
"""The kinds of attachment that decide what subscribers are sent."""

# Each row is a place in the order, a kind, a name, and one or two statements. Row filters and column lists
# are read through JSON, because servers before version 15 have no such columns.
_ATTACHMENTS = """
WITH old AS (
    SELECT oid, relname, relreplident, reloptions, format('%I.%I', current_schema(), relname) AS name
    FROM pg_class WHERE oid = to_regclass(format('%I.%I', current_schema(), CAST(? AS TEXT)))
)
SELECT 1, 'replica identity', 'FULL', format('ALTER TABLE %s REPLICA IDENTITY FULL', name), NULL
    FROM old WHERE relreplident = 'f'
UNION ALL SELECT 2, 'publication', p.pubname, concat(
        format('ALTER PUBLICATION %I ADD TABLE %s', p.pubname, name),
        (SELECT ' (' || string_agg(quote_ident(attname), ', ') || ')'
            FROM jsonb_array_elements_text(listed -> 'attnames') AS attname
            WHERE to_jsonb(r) ->> 'prattrs' IS NOT NULL),
        ' WHERE (' || (listed ->> 'rowfilter') || ')'), NULL
    FROM old JOIN pg_publication_rel r ON prrelid = old.oid JOIN pg_publication p ON p.oid = prpubid,
    LATERAL (SELECT (SELECT to_jsonb(t) FROM pg_publication_tables t
        WHERE t.pubname = p.pubname AND schemaname = current_schema() AND tablename = relname)) AS t (listed)
UNION ALL SELECT 3, 'index', indexrelid::regclass::text, pg_get_indexdef(indexrelid), NULL
    FROM old JOIN pg_index ON indrelid = old.oid WHERE NOT EXISTS (
        SELECT FROM pg_constraint WHERE conrelid = old.oid AND conindid = indexrelid AND contype <> 'f')
UNION ALL SELECT CASE contype WHEN 'f' THEN 5 ELSE 4 END, 'constraint', conname,
        format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid)), NULL
    FROM old JOIN pg_constraint c ON conrelid = old.oid WHERE contype IN ('c', 'f', 'p', 'u', 'x')
UNION ALL SELECT 6, 'identity index', indexrelid::regclass::text,
        format('ALTER TABLE %s REPLICA IDENTITY USING INDEX %s', name, indexrelid::regclass), NULL
    FROM old JOIN pg_index ON indrelid = old.oid WHERE indisreplident
UNION ALL SELECT 7, 'trigger', tgname, pg_get_triggerdef(t.oid), 'ALTER TABLE ' || name || CASE tgenabled
        WHEN 'D' THEN ' DISABLE' WHEN 'R' THEN ' ENABLE REPLICA' WHEN 'A' THEN ' ENABLE ALWAYS'
        END || ' TRIGGER ' || quote_ident(tgname)
    FROM old JOIN pg_trigger t ON tgrelid = old.oid WHERE NOT tgisinternal
UNION ALL SELECT 8, 'storage parameter', option_name,
        format('ALTER TABLE %s SET (%I = %L)', name, option_name, option_value), NULL
    FROM old, pg_options_to_table(reloptions)
UNION ALL SELECT 9, 'comment on', coalesce(attname, relname), format('COMMENT ON %s IS %L',
        coalesce('COLUMN ' || name || '.' || quote_ident(attname), 'TABLE ' || name), description), NULL
    FROM old JOIN pg_description ON objoid = old.oid AND classoid = 'pg_class'::regclass
    LEFT JOIN pg_attribute ON attrelid = old.oid AND attnum = objsubid
"""

# TRUNCATE refuses a table that takes part in a foreign key, which shows in its triggers.
_MOSTLY_DEAD = """
SELECT oid FROM pg_class, pg_stat_get_xact_tuples_deleted(oid) AS deleted
WHERE oid = to_regclass(?) AND NOT relhastriggers AND pg_stat_get_xact_tuples_updated(oid) + deleted
    > 500 + (pg_stat_get_xact_tuples_inserted(oid) - deleted) / 2
"""

_OLDER_READERS = """
SELECT 1 FROM (
    SELECT backend_xid FROM pg_stat_activity
    UNION ALL SELECT backend_xmin FROM pg_stat_activity WHERE datname = current_database() OR datname IS NULL
    UNION ALL SELECT xmin FROM pg_replication_slots
    UNION ALL SELECT transaction FROM pg_prepared_xacts
) AS oldest (seen) WHERE age(seen) > age(CAST(CAST(? AS TEXT) AS xid))
"""


def created_by(statement: str) -> str | None:
    """Return the name of the table that a statement creates, if it creates one."""
    found = _NEW_TABLE.match(code_of(statement))
    return found[1] if found else None


def missing_identities(session: Session, table: str | None = None) -> list[str]:
    """Return statements that give a replica identity to this table, or to all that have none.

    A publication forbids updates and deletes in a table that has neither a primary key nor this.
    """
    rows = session.execute(
        f"SELECT format('ALTER TABLE %s REPLICA IDENTITY FULL', oid::regclass) {_OWNED} "
        f"{'AND relname = ?' if table else ''} AND relreplident = 'd' AND NOT pg_is_in_recovery() "
        "AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate)",
        [table] if table else [],
    )
    return [sql for (sql,) in rows]


def access_to(session: Session, table: str) -> list[tuple[str | None, str]]:
    """Return statements that give a table's successor its owner, its grants and its row security.

    Each comes after the column that it needs, if any. A table that is new gets the owner and the grants
    of `events`, so that whoever can use the journal still can.
    """
    return [(column, sql) for _, column, sql in session.execute(_ACCESS, [table])]


def attachments(session: Session, tables: Sequence[str]) -> list[Attachment]:
    """Return what would be dropped with these tables, apart from access, in an order that can be made."""
    ranked = [
        (rank, Attachment(kind, table, name, tuple(filter(None, statements))))
        for table in tables
        for rank, kind, name, *statements in session.execute(_ATTACHMENTS, [table])
    ]
    return [attachment for _, attachment in sorted(ranked)]


def owned(session: Session) -> list[str]:
    """Return the tables that this role may alter, with quotes where they need them."""
    return [name for (name,) in session.execute(f"SELECT oid::regclass {_OWNED}")]


def owns_all(session: Session) -> bool:
    """Return whether this role may alter every table of the journal's schema."""
    sql = f"SELECT count(*) FROM pg_class WHERE {IN_OUR_SCHEMA} AND relkind = 'r'"
    return bool(session.execute(sql)[0][0] == len(owned(session)))


def current_transaction(session: Session) -> int:
    """Return the id of this transaction, in the 32 bits that the server's views show."""
    return int(session.execute("SELECT txid_current() % 4294967296")[0][0])


def has_readers_before(session: Session, transaction: int) -> bool:
    """Return whether anyone may still see the database as it was before a transaction began."""
    return bool(session.execute(_OLDER_READERS, [str(transaction)]))


def compact(session: Session, table: str) -> None:
    """Rewrite a table without its dead rows.

    VACUUM FULL cannot run in a transaction, and through a pooler only a transaction can hold the write
    lock or a setting. CLUSTER does the same work in one, but it needs an index.
    """
    session.execute(f"CREATE INDEX journal_compacting ON {table} ((1))")
    session.execute(f"CLUSTER {table} USING journal_compacting")
    session.execute("DROP INDEX journal_compacting")
    session.execute(f"ANALYZE {table}")


def remove_dead_rows(session: Session, temporary_tables: Sequence[str]) -> None:
    """Copy out and back each of these tables that is mostly old versions of its rows.

    The server keeps every version until the transaction ends, and each update of a row passes over all of
    that row's. So a replay that counts events in one row would otherwise take quadratic time.
    """
    for table in temporary_tables:
        for (oid,) in session.execute(_MOSTLY_DEAD, [table]):
            spare = f"journal_spare_{oid}"
            session.execute(f"CREATE TEMPORARY TABLE IF NOT EXISTS {spare} (LIKE {table}) ON COMMIT DROP")
            for source, target in ((table, spare), (spare, table)):
                session.execute(f"INSERT INTO {target} TABLE {source}")
                session.execute(f"TRUNCATE {source}")
