"""The page of workers: who is alive, who has gone, and what waits."""

from functools import partial

from flowkit.runs.lookup import existing
from flowkit.runs.stats import Stats, stats_of
from flowkit.runs.views import has_lost_worker
from journal import Journal
from journal_tools.ui.visits import Page, Visit
from projections.flows import runs

_MOST_LINES = 20
_FEW = 10


def index(visit: Visit) -> Page:
    """Show the workers, the runs by status, and the longest lines for a limit."""
    journal, stats, gone = visit.console.journal, None, {}
    if visit.console.engine():
        # Heartbeats and deaths are not events, so only the time says when to look again.
        stamp = visit.current_stamp(lasting_ms=1000)
        stats, gone = visit.compute("workers", partial(_read, journal), stamp=stamp) or (None, {})
    lines = sorted(stats.lines, key=lambda line: -line.waiting) if stats else []
    context = {"stats": stats, "gone": gone, "lines": lines[:_MOST_LINES], "few": _FEW}
    return Page("workers.html", context)


def _read(journal: Journal) -> tuple[Stats, dict[str, list[str]]]:
    """Return the figures, and the runs that are still held by each worker that has gone."""
    stats = stats_of(journal)
    with journal.read() as tx:
        owned = {owner: runs.owned_by(tx, owner) for owner in runs.owners(tx)}
        firsts = {owner: existing(tx, ids[0]) for owner, ids in owned.items()}
        return stats, {
            owner: ids for owner, ids in owned.items() if has_lost_worker(tx, firsts[owner], journal.has_died)
        }
