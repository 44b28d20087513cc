"""The list of runs, and the page of one."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from flowkit.runs.lookup import existing
from journal_tools.ui import rounds, timeline
from journal_tools.ui.rounds import FEW, Round
from journal_tools.ui.visits import BadRequest, Page, Visit
from projections.flows import Run, Status, links, runs

PAGE_SIZE = 50


class Slice(NamedTuple):
    """One page of a list, which begins at the item numbered `start`."""

    items: Sequence[Any]
    start: int
    total: int
    size: int


def index(visit: Visit) -> Page:
    """List runs, newest first."""
    flow, status = visit.text("flow"), visit.text("status")
    if status and status not in tuple(Status):
        raise BadRequest(f"a run's status is one of {', '.join(Status)}", 400)
    found: list[Run] = []
    names: list[str] = []
    if visit.console.engine():
        with visit.console.journal.read() as tx:
            before = visit.number("before")
            found = runs.page(
                tx, flow=flow or None, status=status or None, before=before, limit=PAGE_SIZE + 1
            )
            names = list(runs.flow_names(tx))
    older = found[PAGE_SIZE - 1].position if len(found) > PAGE_SIZE else None
    return Page("runs.html", {"runs": found[:PAGE_SIZE], "older": older, "flows": names, "statuses": Status})


def show(visit: Visit) -> Page:
    """Show one round of a run: the latest, unless the address names another."""
    journal, id, number = visit.engine.journal, visit.text("id"), visit.number("round")
    with journal.read() as tx:
        run = runs.find(tx, id) or existing(tx, id.strip())
    round, is_current = visit.console.background_reads.get(
        ("run", run.id, run.position, number),
        lambda tx: rounds.read(tx, run.id, number, journal.location),
        stamp=run if run.status.ended else None,
    )
    with journal.read() as tx:
        existing(tx, run.id)  # It may have been pruned meanwhile.
        children = _page(round.children if round else (), visit.number("children"), FEW)
        context = {
            "run": round.run if round else run,
            "round": round,
            "few": FEW,
            "labels_given": runs.admission(tx, run.id).labels,
            "parents": links.parents(tx, run.id)[:FEW],
            "children": children._replace(items=[runs.find(tx, child) for child in children.items]),
            **(_steps(visit, round, tx.now) if round else {}),
        }
    return Page("run.html", context, is_current)


def _steps(visit: Visit, round: Round, now: int) -> dict[str, Any]:
    within, name, state = visit.text("within"), visit.text("named"), visit.text("state")
    rows = round.rows.get(within, [])
    if name:
        rows = [row for row in rows if row.step and row.step.name == name]
    if state:
        rows = [row for row in rows if row.state == state]
    page = _page(rows, visit.number("steps"), PAGE_SIZE)
    bars = {row.address: row.bars(round.ended_at or now) for row in page.items}
    chosen = round.history.steps.get(visit.text("step"))
    return {
        "rows": page,
        "bars": bars,
        "axis": timeline.Axis(chain.from_iterable(bars.values())),
        "step": chosen,
        "step_state": chosen and timeline.state_of(chosen),
        "states": timeline.STATES,
    }


def _page(items: Sequence[Any], start: int | None, size: int) -> Slice:
    first = start if start and start < len(items) else 0
    return Slice(items[first : first + size], first, len(items), size)
