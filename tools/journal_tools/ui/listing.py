"""The list of runs, and its filters."""

from typing import Any

from flowkit.errors import Refused
from flowkit.runs import filters
from flowkit.runs.views import has_lost_worker
from journal import Transaction
from journal.common.terminal import one_line
from journal.common.times import milliseconds_at
from journal_tools.ui.visits import BadRequest, Page, Visit, link
from projections.flows import Run, Status, runs, search
from projections.flows.events import run_of
from projections.flows.search import Filter

PAGE_SIZE = 50


def index(visit: Visit) -> Page:
    """List runs, newest first, or those that an open page must keep. A refused filter stays in its field."""
    journal, before, given = visit.console.journal, visit.number("before"), filters_of(visit)
    context: dict[str, Any] = {"filters": given, "statuses": Status, "runs": [], "older": None, "flows": []}
    context |= {"lost": (), "fault": "", "is_behind": False}
    if visit.console.engine():
        with journal.read() as tx:
            context["flows"] = runs.flow_names(tx)
    try:
        wanted = filter_of(visit)
    except (BadRequest, Refused) as refusal:
        return Page("runs.html", context | {"fault": str(refusal)}, 400)

    def read(tx: Transaction) -> list[Run]:
        place = search.place_at(tx, before) if before else None
        return search.page(tx, wanted, before=place, limit=PAGE_SIZE + 1)

    subject = (link("runs", before=before, **given), visit.zone)
    found = (visit.read(subject, read) if context["flows"] else None) or []
    listed = found[:PAGE_SIZE]
    with journal.read() as tx:
        shown = _runs_at(tx, visit.shown) if visit.shown else listed
        current = filter(None, (runs.find(tx, run.id) for run in shown if run.owner))
        context["lost"] = {run.id for run in current if has_lost_worker(tx, run, journal.has_died)}
    context |= {"runs": shown, "is_behind": [run.id for run in shown] != [run.id for run in listed]}
    context["older"] = shown[-1].position if shown and len(found) > PAGE_SIZE else None
    return Page("runs.html", context)


def _runs_at(tx: Transaction, positions: tuple[int, ...]) -> list[Run]:
    starts = (record for at in positions for record in tx.events(after=at - 1, through=at))
    return [run for record in starts if (run := runs.find(tx, run_of(record.stream)))]


def filters_of(visit: Visit) -> dict[str, Any]:
    """Return the filters as they were typed, by the names of their fields."""
    labels = [label.strip() for label in visit.fields.getlist("label") if label.strip()]
    typed = {name: visit.text(name).strip() for name in ("flow", "status", "prefix", "since", "until")}
    return typed | {"label": list(dict.fromkeys(labels))}


def filter_of(visit: Visit) -> Filter:
    """Return what the filters ask for. A time is in the reader's zone."""
    given, now = filters_of(visit), visit.console.journal.clock.now()
    since, until = (_time(given[name], name, now, visit) for name in ("since", "until"))
    if since and until and since >= until:
        raise BadRequest("make until later than since: a date means its first moment")
    return filters.filter_of(
        now,
        flow=given["flow"] or None,
        status=given["status"] or None,
        labels=_labels(given["label"]) or None,
        id_prefix=given["prefix"] or None,
        since=since,
        until=until,
    )


def _time(text: str, name: str, now: int, visit: Visit) -> int | None:
    try:
        return milliseconds_at(text, now, visit.zone) if text else None
    except ValueError as error:
        raise BadRequest(f"{name}: {error}") from None


def _labels(typed: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in typed:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise BadRequest(f"a label is written as customer=acme, not {one_line(text, 60)!r}")
        if labels.setdefault(name, value) != value:
            raise BadRequest(f"a run has one value for the label {one_line(name, 60)!r}: keep one")
    return labels
