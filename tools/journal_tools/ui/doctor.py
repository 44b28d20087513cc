"""The doctor, in a thread of its own: a large journal takes far longer to check than a page may."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from journal import Journal, JournalError
from journal_tools.loading import with_built_in
from projections import Projection, Report, verify


class CheckState(NamedTuple):
    """One check of the journal: under way while it has a `stage`, and then a `report` or a `failure`."""

    at: int
    stage: str = ""
    done: int = 0
    total: int = 1
    report: Report | None = None
    failure: str = ""


class _Stopped(BaseException):
    """Not an `Exception`, which the doctor would take for a projection's fault."""


class Doctor:
    """Runs one check at a time, and keeps the latest."""

    def __init__(self, journal: Journal, given: Sequence[Projection]) -> None:
        self.latest: CheckState | None = None
        self._journal = journal
        self._given = given
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._stopping = False

    def start(self) -> None:
        """Begin a check, unless one is under way."""
        with self._starting:
            if self.latest is None or not self.latest.stage:
                self.latest = CheckState(self._journal.clock.now(), "starting")
                self._thread = threading.Thread(target=self._check, args=[self.latest.at], name="doctor")
                self._thread.start()

    def stop(self) -> None:
        """Abandon a check, and wait until its scratch files are gone."""
        self._stopping = True
        if self._thread is not None:
            self._thread.join()

    def _check(self, at: int) -> None:
        def progress(stage: str, done: int, total: int) -> None:
            if self._stopping:
                raise _Stopped
            self.latest = CheckState(at, stage, done, total)

        outcome = CheckState(at, failure="it was interrupted")
        try:
            with self._journal.read() as tx:
                projections = with_built_in(tx.catalog(), self._given)
            outcome = CheckState(at, report=verify(self._journal, projections=projections, progress=progress))
        except (JournalError, OSError) as error:
            outcome = CheckState(at, failure=str(error))
        except _Stopped:
            pass
        finally:
            self.latest = outcome
