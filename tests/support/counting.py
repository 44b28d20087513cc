"""Counting what SQLite does, which unlike time is the same on every machine."""

from contextlib import contextmanager

import apsw


class Counted(list):
    """The statements that have finished, as SQLite's profile reports them."""

    @property
    def instructions(self):
        """These rise with each row that is visited, whether or not it is returned."""
        return sum(statement["stmt_status"]["SQLITE_STMTSTATUS_VM_STEP"] for statement in self)

    def transactions(self):
        """Return the text of each transaction's statements, if no two transactions overlapped."""
        transactions = []
        for sql in (statement["sql"] for statement in self):
            if sql.startswith("BEGIN"):
                transactions.append([])
            transactions[-1].append(sql)
        return transactions


class Counter:
    def __init__(self):
        self._counted = None

    @contextmanager
    def counting(self):
        self._counted = Counted()
        try:
            yield self._counted
        finally:
            self._counted = None

    def watch(self, connection):
        connection.trace_v2(apsw.SQLITE_TRACE_PROFILE, self._note)

    def _note(self, statement):
        if self._counted is not None:
            self._counted.append(statement)


@contextmanager
def counted_sql():
    """Watch every connection that is opened in the block."""
    counter = Counter()
    apsw.connection_hooks.append(counter.watch)
    try:
        yield counter
    finally:
        apsw.connection_hooks.remove(counter.watch)
