"""Freeing the workspace's store of what neither the cache nor any run still needs."""

from collections.abc import Collection, Iterator
from datetime import timedelta

from flowkit.workspace import Swept, Workspace
from journal import Duration, Journal
from projections.flows import History, Run, Status, search
from projections.flows.search import Filter

_PAGE = 100


def sweep(journal: Journal, workspace: Workspace, *, unused_for: Duration = timedelta(days=30)) -> Swept:
    """Remove the cached outputs and snapshots that nothing has used for so long. Workers may be running.

    The snapshot of a step that could yet be resumed or retried stays, however old it is.
    On an event loop, call this through `asyncio.to_thread`.
    """
    return workspace.sweep(unused_for, keep=set(_snapshots_needed(journal)))


def drop_outputs(journal: Journal, workspace: Workspace, snapshots: Collection[str]) -> set[str]:
    """Remove some snapshots of cached outputs at once. Return those that a run still needs to restore."""
    needed = set(_snapshots_needed(journal))
    workspace.sweep(timedelta.max, keep=needed, drop=snapshots)
    return needed.intersection(snapshots)


def _snapshots_needed(journal: Journal) -> Iterator[str]:
    # Not asked for by status, or a run whose status changed meanwhile could be missed.
    page: list[Run] = []
    while True:
        with journal.read() as tx:
            page = search.page(tx, Filter(), before=search.place_of(page[-1]) if page else None, limit=_PAGE)
            histories = (History.read(tx, run) for run in page if run.status is not Status.COMPLETED)
            steps = (step for history in histories for step in history.steps.values())
            needed = [step.snapshot for step in steps if step.snapshot and step.status != "completed"]
        yield from needed
        if not page:
            return
