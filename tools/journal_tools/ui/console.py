"""What the pages share: one journal, and its engine and square if it has them."""

import threading
from collections.abc import Sequence
from typing import Self

from flowkit import Engine
from journal import Journal
from journal_tools.ui.background_reads import BackgroundReads
from journal_tools.ui.doctor import Doctor
from projections import Projection, flows
from projections import square as square_facts
from square import Square


class Console:
    """Opens a journal's flows and its square once they exist. It never creates either."""

    def __init__(self, journal: Journal, *, read_only: bool, projections: Sequence[Projection] = ()) -> None:
        self.journal = journal
        self.read_only = read_only
        self.doctor = Doctor(journal, projections)
        self.background_reads = BackgroundReads()
        self._engine: Engine | None = None
        self._square: Square | None = None
        self._opening = threading.Lock()

    def engine(self) -> Engine | None:
        """Return an engine that runs nothing, if flows have used the journal."""
        with self._opening:
            if self._engine is None:
                with self.journal.read() as tx:
                    has_flows = flows.PROJECTION.name in tx.catalog()
                self._engine = Engine(self.journal, worker=False) if has_flows else None
            return self._engine

    def square(self) -> Square | None:
        """Return the square, if one has been built."""
        with self._opening:
            if self._square is None:
                with self.journal.read() as tx:
                    is_built = square_facts.is_built(tx)
                self._square = Square.open(self.journal) if is_built else None
            return self._square

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.doctor.stop()
        self.background_reads.close()
        for opened in (self._engine, self._square):
            if opened is not None:
                opened.close()
