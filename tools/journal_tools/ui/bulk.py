"""Retrying or cancelling all the runs that match a filter.

The page counts them once, by a dry run. Confirming it touches those runs and no other, and retries only
those that are still as they were counted.
"""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from flowkit.definition.identity import digest
from flowkit.runs import repair
from flowkit.runs.bulk import BulkCancel, BulkReport, BulkRetry
from journal import Journal, WriteTransaction
from journal.common.terminal import counted
from journal.maintenance.progress import silently
from journal_tools.ui import consent, listing
from journal_tools.ui.visits import BadRequest, Done, Page, Visit, link
from projections.flows import History, Run
from projections.flows.search import Filter

_DONE = {"retry": "retried", "cancel": "cancelled"}


class Count(NamedTuple):
    """What a change would do to the runs that matched at one moment."""

    wanted: Filter
    seen: dict[str, str]
    """By the id of each run that it would change, the state for which a retry's consent holds."""
    report: BulkReport
    repeats: Counter[str]
    """For each irreversible step, in how many runs it would repeat."""

    @property
    def digest(self) -> str:
        """What tells it from a count of other runs, or of the same in another state."""
        return digest(*self.seen, *self.seen.values())


class _DryRunRetry(BulkRetry):
    def __init__(self, wanted: Filter) -> None:
        super().__init__(wanted, "", ())
        self.seen: dict[str, str] = {}
        self.repeats: Counter[str] = Counter()

    def _retry(self, tx: WriteTransaction, run: Run) -> None:
        needed = _consent_for(tx, run)
        self.seen[run.id] = needed.seen
        self.repeats.update({effect.group for effect in needed.effects})


class _ConfirmedRetry(BulkRetry):
    def __init__(self, count: Count, by: str, repeat: Collection[str]) -> None:
        super().__init__(count.wanted, by, repeat)
        self._seen = count.seen

    def _retry(self, tx: WriteTransaction, run: Run) -> None:
        consent.require_unchanged(run, self._seen[run.id], _consent_for(tx, run).seen)
        repair.retry(tx, run.id, repeat=self._repeat, by=self._by, strict=True)


def confirm(visit: Visit) -> Page:
    """Say how many runs a change would touch, and ask whether to make it."""
    if visit.console.read_only:
        raise BadRequest("this console is read-only: start it without --read-only to change things", 403)
    with visit.engine.journal.read() as tx:
        at = visit.shown[0] if visit.shown else tx.position
    context = {"count": _count(visit, at), "at": at, "filters": listing.filters_of(visit)}
    return Page("bulk.html", context | {"change": visit.text("change"), "done": _DONE[visit.text("change")]})


def apply(visit: Visit) -> Done:
    """Change the runs that were counted, if they still match."""
    count, by, change = _count(visit, visit.number("at") or 0), visit.signature(), visit.text("change")
    if count is None or count.digest != visit.text("counted"):
        raise BadRequest("this count is out of date: reload the page, and confirm the new one", 409)
    repeat = visit.fields.getlist("repeat")
    bulk = _ConfirmedRetry(count, by, repeat) if change == "retry" else BulkCancel(count.wanted, by)
    report = bulk.apply(visit.engine.journal, dry_run=False, progress=silently, only=list(count.seen))
    notice = f"{report.done:,} of {counted(count.report.done, 'run')} {_DONE[change]}."
    if unticked := report.reasons.get("would_repeat"):
        notice += f" {unticked:,} refused, for an irreversible step whose box was not ticked."
    if others := [each for each in report.refusals if each.code != "would_repeat"]:
        notice += f" {len(others):,} left alone, such as this: {others[0].message}."
    return Done(notice, link("runs", **listing.filters_of(visit)), {"by": by})


def _count(visit: Visit, at: int) -> Count | None:
    change, wanted = visit.text("change"), listing.filter_of(visit)
    if change not in _DONE:
        raise BadRequest(f"the change is one of {', '.join(_DONE)}", 400)
    if wanted == Filter():
        raise BadRequest(f"with no filter, this would {change} every run: choose one first", 400)
    subject = (link("bulk", change=change, **listing.filters_of(visit)), visit.zone, at)
    return visit.compute(subject, partial(_dry_run, visit.engine.journal, change, wanted), stamp=at)


def _dry_run(journal: Journal, change: str, wanted: Filter) -> Count:
    if change == "retry":
        retry = _DryRunRetry(wanted)
        return Count(wanted, retry.seen, retry.apply(journal, dry_run=True, progress=silently), retry.repeats)
    cancel = BulkCancel(wanted, "")
    report = cancel.apply(journal, dry_run=True, progress=silently)
    return Count(wanted, dict.fromkeys(cancel.taken, ""), report, Counter())


def _consent_for(tx: WriteTransaction, run: Run) -> consent.Consent:
    return consent.to_retry(tx, repair.require_unowned(tx, run.id), History.read(tx, run))
