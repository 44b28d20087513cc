"""Catching for a reader in another process, as the command and the MCP server do.

Writing to that reader can fail, and a receipt cannot be taken back. So the says are reserved, then
written out, and only then marked as seen.
"""

from contextlib import suppress

from journal import Journal, JournalError, WriteTransaction
from projections import square as facts
from square import catch
from square.catch import Wanted
from square.reading import reservations
from square.results import Caught

_RELEASE_TIMEOUT_SECONDS = 2


class Handover:
    """The says of one catch, on their way to its reader. After `take`, call `confirm` or `release`."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._name = ""
        self._indexes: list[int] = []
        self._built = 0

    def take(self, tx: WriteTransaction, name: str, wanted: Wanted) -> Caught:
        """Like `catch`, but reserve the says instead of marking them as seen."""
        viewer = catch.checked_viewer(tx, name, wanted)
        says = catch.choose(tx, viewer, wanted)
        self._name, self._indexes, self._built = (
            viewer.name,
            [say.index for say in says],
            facts.header(tx).built,
        )
        unseen = [index for index in self._indexes if facts.receipt(tx, viewer.name, index) is None]
        reservations.reserve(tx, viewer.name, unseen)
        return catch.result(tx, name, wanted, says, as_if_seen=unseen)

    def confirm(self) -> None:
        """Mark the says as seen, now that the reader has them."""
        if self._indexes:
            with self._journal.write() as tx:
                if facts.header(tx).built == self._built:
                    facts.mark_seen(tx, self._name, self._indexes, tx.now)
                    reservations.release(tx, self._name, self._indexes)

    def release(self) -> None:
        """Leave the says for the next catch. If this fails, their reservations run out by themselves."""
        if self._indexes:
            with suppress(JournalError), self._journal.write(timeout=_RELEASE_TIMEOUT_SECONDS) as tx:
                reservations.release(tx, self._name, self._indexes)
