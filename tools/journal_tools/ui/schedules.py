"""The page of schedules, and pausing, resuming and triggering one."""

from typing import NamedTuple

from flowkit.runs import schedules
from flowkit.runs.schedules import ScheduleView
from flowkit.runs.stats import live_workers
from journal import Record, Transaction
from journal.common.terminal import counted
from journal_tools.ui.visits import BadRequest, Done, Page, Visit
from projections.flows import schedules as stored
from projections.flows.events import SchedulePaused, ScheduleQueued

PAGE_SIZE = 50
_OVERDUE_MS = 60_000
_RECENT_EVENTS = 30


class Card(NamedTuple):
    """A schedule, with the events that paused it and that lately triggered it."""

    schedule: ScheduleView
    pause: Record | None
    trigger: Record | None


def index(visit: Visit) -> Page:
    """List the schedules by name, from the one `after` a name."""
    journal, after = visit.console.journal, visit.text("after")

    def read(tx: Transaction) -> list[Card]:
        later = sorted((each for each in stored.every(tx) if each.name > after), key=lambda each: each.name)
        return [_card(tx, schedules.describe(tx, each)) for each in later[: PAGE_SIZE + 1]]

    found = (visit.read(("schedules", after), read) if visit.console.engine() else None) or []
    with journal.read() as tx:
        has_worker = bool(found and live_workers(journal, tx))
    later = found[PAGE_SIZE - 1].schedule.name if len(found) > PAGE_SIZE else None
    context = {"cards": found[:PAGE_SIZE], "later": later, "has_worker": has_worker, "overdue": _OVERDUE_MS}
    return Page("schedules.html", context)


def change(visit: Visit) -> Done:
    """Pause, resume or trigger a schedule, or drop the times of its backfills."""
    schedule, what = visit.engine.schedule_handle(visit.text("name")), visit.text("change")
    by = visit.signature()
    match what:
        case "trigger":
            notice = f"Queued the run {schedule.trigger(by=by)}."
        case "pause":
            notice = "Paused." if schedule.pause(by=by) else "It was paused already."
        case "resume":
            notice = "Resumed." if schedule.resume(by=by) else "It was not paused."
        case "cancel-backfill":
            notice = f"Dropped {counted(schedule.cancel_backfill(by=by), 'time')}."
        case _:
            raise BadRequest("the change is one of pause, resume, trigger and cancel-backfill")
    return Done(notice, "schedules", {"by": by})


def _card(tx: Transaction, schedule: ScheduleView) -> Card:
    stream = stored.stream_of(schedule.name)
    recent = tx.stream(stream, max(tx.version(stream) - _RECENT_EVENTS, 0))
    triggers = [
        each for each in recent if isinstance(each.event, ScheduleQueued) and each.event.by == "trigger"
    ]
    pause = _last_pause(tx, schedule.name) if schedule.paused else None
    return Card(schedule, pause, triggers[-1] if triggers else None)


def _last_pause(tx: Transaction, name: str) -> Record | None:
    stream = stored.stream_of(name)
    newest_first = (tx.event(stream, version) for version in range(tx.version(stream), 0, -1))
    return next((each for each in newest_first if each and isinstance(each.event, SchedulePaused)), None)
