"""What the index modules share in writing their SQL."""

from collections.abc import Collection, Iterator
from itertools import chain, repeat
from typing import TypeAlias, TypeVar

from journal import Tables, Transaction
from projections.square.model import MAX_INDEX, Page, name_key
from projections.square.text import escape

T = TypeVar("T")

PAGE_SIZE = 100

Reader: TypeAlias = Transaction | Tables
"""What a read takes. The projection's handlers use the same reads as everyone else."""


def stored_key(name: str) -> str:
    """Return a name's identity as the tables hold it."""
    return escape(name_key(name))


def one_of(column: str, values: Collection[object]) -> str:
    """Return the condition that a column equals one of as many parameters as there are values."""
    return f"{column} IN ({', '.join('?' * len(values)) or 'NULL'})"


def upper_bound(before: int | None) -> int:
    """Return an exclusive bound on indexes, which lets all through if none is given."""
    return MAX_INDEX + 1 if before is None else before


def page_sizes(expected: int) -> Iterator[int]:
    """Yield the page sizes for a reader who will probably stop after `expected` items."""
    return chain([min(expected, PAGE_SIZE)], repeat(PAGE_SIZE))


def page_of(found: list[T], limit: int, newest: bool) -> Page[T]:
    """Make a page from the result of a query that asked for `limit + 1` items."""
    items = found[:limit]
    return Page(items[::-1] if newest else items, len(found) > limit)
