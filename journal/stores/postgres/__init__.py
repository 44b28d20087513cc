"""The journal in one schema of a PostgreSQL database, through psycopg's binding of libpq."""

from journal.stores.postgres.opening import new_schema, open_postgres

__all__ = ["new_schema", "open_postgres"]
