"""All the runs that match a filter: go through them, mend them, or erase them."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

from flowkit.engine.observing.observers import Observers
from flowkit.errors import InvalidFilter
from flowkit.runs.bulk import BulkCancel, BulkChange, BulkReport, BulkResume, BulkRetry
from journal import Journal, WriteTransaction
from journal.maintenance.progress import Progress, silently
from projections.flows import Run, search
from projections.flows.search import Filter

if TYPE_CHECKING:
    from flowkit.runs.erasing import EraseReport
    from flowkit.workspace import Workspace

_PAGE = 500


class Selection:
    """What `Engine.select` gives. It holds no runs: each use looks at the journal anew.

    A change commits a few runs at a time, so it is safe to interrupt and to repeat. With `dry_run` it only
    reports. `progress` is called with the name of a stage, how much of that is done, and its total.
    """

    __slots__ = ("_journal", "_observers", "_wanted", "_workspace")

    def __init__(
        self, journal: Journal, wanted: Filter, workspace: "Workspace | None", observers: Observers
    ) -> None:
        self._journal = journal
        self._observers = observers
        self._wanted = wanted
        self._workspace = workspace

    def __iter__(self) -> Iterator[Run]:
        """Yield the runs, newest first. No snapshot stays open, and the loop may change or erase them."""
        before = None
        while True:
            with self._journal.read() as tx:
                page = search.page(tx, self._wanted, before=before, limit=_PAGE)
            yield from page
            if len(page) < _PAGE:
                return
            before = search.place_of(page[-1])

    def __bool__(self) -> bool:
        with self._journal.read() as tx:
            return bool(search.page(tx, self._wanted, limit=1))

    def count(self) -> int:
        """Return how many runs match now."""
        with self._journal.read() as tx:
            return search.count(tx, self._wanted)

    def retry(
        self,
        *,
        repeat: Collection[str] = (),
        by: str = "",
        dry_run: bool = False,
        progress: Progress = silently,
    ) -> BulkReport:
        """Run again what failed. A run that would repeat an irreversible step not in `repeat` is refused."""
        return self._apply(BulkRetry(self._required_filter("retry"), by, repeat), dry_run, progress)

    async def aretry(
        self,
        *,
        repeat: Collection[str] = (),
        by: str = "",
        dry_run: bool = False,
        progress: Progress = silently,
    ) -> BulkReport:
        """Like `retry`, without blocking the event loop."""
        return await asyncio.to_thread(self.retry, repeat=repeat, by=by, dry_run=dry_run, progress=progress)

    def cancel(self, *, by: str = "", dry_run: bool = False, progress: Progress = silently) -> BulkReport:
        """Cancel the runs and their descendants. Undos still run."""
        return self._apply(BulkCancel(self._required_filter("cancel"), by), dry_run, progress)

    async def acancel(
        self, *, by: str = "", dry_run: bool = False, progress: Progress = silently
    ) -> BulkReport:
        """Like `cancel`, without blocking the event loop."""
        return await asyncio.to_thread(self.cancel, by=by, dry_run=dry_run, progress=progress)

    def resume(self, *, by: str = "", dry_run: bool = False, progress: Progress = silently) -> BulkReport:
        """Lift each `park`, and rerun each failure that has parked a run."""
        return self._apply(BulkResume(self._required_filter("resume"), by), dry_run, progress)

    async def aresume(
        self, *, by: str = "", dry_run: bool = False, progress: Progress = silently
    ) -> BulkReport:
        """Like `resume`, without blocking the event loop."""
        return await asyncio.to_thread(self.resume, by=by, dry_run=dry_run, progress=progress)

    def erase(self, *, dry_run: bool = False, progress: Progress = silently) -> "EraseReport":
        """Remove the finished runs, those that they started, and their cache entries, for good.

        The whole journal is then rewritten, while writers wait. The report says what had to stay.
        """
        from flowkit.engine.sweeping import drop_outputs  # Few programs erase, and these are slow to import.
        from flowkit.runs.erasing import erase

        wanted = self._required_filter("erase")
        drop = partial(drop_outputs, self._journal, self._workspace) if self._workspace else None
        return erase(self._journal, wanted, drop_outputs=drop, dry_run=dry_run, progress=progress)

    async def aerase(self, *, dry_run: bool = False, progress: Progress = silently) -> "EraseReport":
        """Like `erase`, without blocking the event loop."""
        return await asyncio.to_thread(self.erase, dry_run=dry_run, progress=progress)

    def __repr__(self) -> str:
        return f"Selection({self._wanted!r})"

    def _apply(self, change: BulkChange, dry_run: bool, progress: Progress) -> BulkReport:
        journal = cast("Journal", _ObservedJournal(self._journal, self._observers))
        return change.apply(journal, dry_run=dry_run, progress=progress)

    def _required_filter(self, verb: str) -> Filter:
        if self._wanted == Filter():
            raise InvalidFilter(
                f"with no filter, this would {verb} every run: give one. If you mean all, say until='now'"
            )
        return self._wanted


class _ObservedJournal:
    """The two methods of a journal that a bulk change uses. Observers hear what each commit did to runs."""

    def __init__(self, journal: Journal, observers: Observers) -> None:
        self.read = journal.read
        self._journal = journal
        self._observers = observers

    @contextmanager
    def write(self) -> Iterator[WriteTransaction]:
        with self._journal.write() as tx:
            before = tx.position
            yield tx
            news = self._observers.news_after(tx, before)
        self._observers.tell(news)
