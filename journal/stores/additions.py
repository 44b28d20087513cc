"""Keeps what an administrator has added to a projection's tables, such as indexes, across a rebuild.

A rebuild drops the tables, and with them all that is attached to them. An addition is anything attached
that the projection's stored schema does not make. It is made again on the new tables, or else it is logged.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from journal.common.logs import write_log
from journal.core.store import Session
from journal.errors import BadStatement, Unavailable, Unstorable

_SAVEPOINT = "journal_additions"


class Attachment(NamedTuple):
    """Something that is dropped with its table, and the statements that make it."""

    kind: str
    table: str
    name: str
    statements: tuple[str, ...]


@contextmanager
def finding_additions(
    session: Session, list_attachments: Callable[[], list[Attachment]], old_statements: Sequence[str]
) -> Iterator[list[Attachment]]:
    """Drop the old tables in this block. After it, the list holds what their schema had not made."""
    additions = list_attachments()
    yield additions
    if additions:
        # Only the database knows which names it gives to a schema's indexes and constraints.
        session.savepoint(_SAVEPOINT)
        for statement in old_statements:
            session.create(statement)
        declared = {(each.kind, each.table, each.name) for each in list_attachments()}
        session.undo(_SAVEPOINT)
        additions[:] = (each for each in additions if (each.kind, each.table, each.name) not in declared)


def restore_additions(
    session: Session, additions: Iterable[Attachment], attach: Callable[[Attachment], None]
) -> None:
    """Call `attach` for each addition. One that the database refuses is logged, and left out."""
    for addition in additions:
        session.savepoint(_SAVEPOINT)
        try:
            attach(addition)
        except (BadStatement, Unavailable, Unstorable) as error:
            session.undo(_SAVEPOINT)
            write_log(
                "journal",
                "warning",
                f"the rebuild of table {addition.table} cannot keep the {addition.kind} {addition.name} "
                f"({error}). If you still need it, correct this and run it as a role that may: "
                f"{'; '.join(addition.statements)}",
            )
        else:
            session.release(_SAVEPOINT)
