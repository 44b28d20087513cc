"""Tells what an SQL statement would do, from its text, so that the rules hold on every store.

This guards against mistakes. It is no defence against code that means harm, which could as well
open the file itself.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from journal.errors import BadDefinition, BadStatement

_NAME_LITERAL_OR_COMMENT = re.compile(r"""("[^"]*")|'[^']*'|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_QUOTED_OR_BLANK = re.compile(r"""("[^"]*"|'[^']*')|(?:--[^\n]*|/\*.*?\*/|\s)+""", re.DOTALL)
_WRITE = re.compile(
    r'\b(?:(?:insert(?:\s+or\s+\w+)?|replace)\s+into|delete\s+from|update(?:\s+or\s+\w+)?(?!\s+set\b))\s+"?(\w+)'
)
_PLAIN_INSERT = re.compile(r"INSERT INTO [^?]+ VALUES (\([?, ]+\))")
_CREATE = re.compile(
    r"create\s+(?:(table)\s+(?:if\s+not\s+exists\s+)?|(?:unique\s+)?index\b[^(]*\bon\s+)([^\s(]+)"
)


class Effect(NamedTuple):
    """The tables that a statement changes, and whether it reads `events`."""

    writes: frozenset[str]
    reads_log: bool


@lru_cache(maxsize=1024)
def effect_of(sql: str) -> Effect:
    """Return what a query or a row change touches, and refuse every other kind of statement."""
    code = code_of(sql).strip().removesuffix(";")
    if ";" in code:
        raise BadStatement("execute takes one statement: call it once for each")
    verb = next(iter(re.findall(r"\w+", code)), "")
    if verb not in {"select", "with", "values", "insert", "update", "delete"}:
        raise BadStatement(
            f"{verb.upper() or 'an empty statement'} is not allowed: execute takes SELECT, INSERT, UPDATE "
            "and DELETE, the `with` block controls the transaction, and a projection's schema makes tables"
        )
    writes = frozenset(_WRITE.findall(code))
    if verb in {"insert", "update", "delete"} and not writes:
        raise BadStatement(f"cannot tell which table this {verb.upper()} changes: write its name plainly")
    return Effect(writes, re.search(r"\bevents\b", code) is not None)


@lru_cache(maxsize=256)
def multi_row_insert(sql: str, rows: int) -> str | None:
    """Turn an INSERT of one row into an INSERT of `rows` rows. Return `None` for any other statement."""
    plain = _PLAIN_INSERT.fullmatch(sql)
    return plain and sql + f", {plain[1]}" * (rows - 1)


def split_schema(schema: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a schema's statements, without comments or layout, and the tables that they create."""
    schema = _QUOTED_OR_BLANK.sub(lambda found: found[1] or " ", schema)
    statements: list[str] = []
    tables: list[str] = []
    start = 0
    for code in code_of(schema).split(";"):
        text = schema[start : start + len(code)].strip()
        start += len(code) + 1
        if not code.strip():
            continue
        created = _CREATE.match(code.strip())
        if created is None:
            raise BadDefinition(f"a schema holds only CREATE TABLE and CREATE INDEX, not {text[:40]!r}")
        if unshared := re.search(r"[(,]\s*\w+\s+(real|jsonb|blob)\b", code):
            raise BadDefinition(
                f"{unshared[1].upper()} differs between SQLite and PostgreSQL: "
                "use BIGINT, DOUBLE PRECISION or TEXT"
            )
        is_table, table = created.groups()
        if not table.isidentifier():
            raise BadDefinition(f"a table's name is one word with no quotes, such as `orders`, not {table}")
        if is_table:
            tables.append(table)
        elif table not in tables:
            raise BadDefinition(f"a schema may index only the tables that it creates, not {table}")
        statements.append(text)
    return tuple(statements), tuple(tables)


def code_of(sql: str) -> str:
    """Return the text with ASCII in lower case, and with literals and comments blanked in place."""
    blanked = _NAME_LITERAL_OR_COMMENT.sub(lambda found: found[1] or " " * len(found[0]), sql)
    return re.sub("[A-Z]+", lambda found: found[0].lower(), blanked)
