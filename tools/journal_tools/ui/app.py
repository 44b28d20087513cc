"""The console's routes, and how a request becomes a call of a page or an action, and a response."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from flowkit import FlowError, RunNotFound
from journal import JournalError, Unstorable
from journal_tools.ui import bulk, conversation, events, listing, questions, repairs, runs, schedules, workers
from journal_tools.ui.console import Console
from journal_tools.ui.guard import Guard
from journal_tools.ui.rendering import templates
from journal_tools.ui.times import Now
from journal_tools.ui.visits import BadRequest, Done, Page, Visit
from square import SquareError

Handler = Callable[[Visit], Page | Done | Response]

_REFUSALS = (BadRequest, FlowError, SquareError, JournalError)
_MOST_SHOWN = 200


def _home(visit: Visit) -> Response:
    console = visit.console
    with suppress(JournalError):
        if console.engine() or console.square():
            return RedirectResponse("runs" if console.engine() else "square")
    return RedirectResponse("journal")


def _position(visit: Visit) -> Response:
    with visit.console.journal.read() as tx:
        return PlainTextResponse(str(tx.position))


PAGES: dict[str, Handler] = {
    "": _home,
    "position": _position,
    "runs": listing.index,
    "bulk": bulk.confirm,
    "run": runs.show,
    "questions": questions.inbox,
    "workers": workers.index,
    "schedules": schedules.index,
    "square": conversation.show,
    "origin": conversation.origin,
    "journal": events.index,
    "event": events.raw_event,
}

ACTIONS: dict[str, Handler] = {
    "cancel": repairs.cancel,
    "resume": repairs.resume,
    "retry": repairs.retry,
    "settle": repairs.settle,
    "change-all": bulk.apply,
    "schedule": schedules.change,
    "answer": questions.answer,
    "join": conversation.join,
    "leave": conversation.leave,
    "say": conversation.say,
    "catch-up": conversation.catch_up,
}
"""The handlers that can change the journal."""


def application(console: Console, token: str) -> ASGIApp:
    """Return the console as an ASGI application that answers only under `/<token>/`."""
    site = _Site(console, f"/{token}/")
    posts = {name: _refuse_change if console.read_only else action for name, action in ACTIONS.items()}
    posts["check"] = events.start_check
    routes = [
        Route(site.root + name, partial(site.handle, handler), methods=[method])
        for method, handlers in (("GET", PAGES), ("POST", posts))
        for name, handler in handlers.items()
    ]
    static = Mount(f"{site.root}static", StaticFiles(directory=Path(__file__).with_name("static")))
    return Guard(Starlette(routes=[*routes, static], exception_handlers={404: site.not_found}), token)


def _refuse_change(visit: Visit) -> Done:
    raise BadRequest("this console is read-only: start it without --read-only to change things", 403)


class _Site:
    def __init__(self, console: Console, root: str) -> None:
        self.root = root
        self._console = console
        self._templates = templates()

    async def handle(self, handler: Handler, request: Request) -> Response:
        fields = request.query_params
        if request.method == "POST":
            fields = QueryParams((await request.body()).decode(errors="replace"))
        cookies = {name: unquote(value) for name, value in request.cookies.items()}
        wants_json = request.headers.get("accept") == "application/json"
        shown = tuple(map(int, re.findall(r"[0-9]{1,18}", request.headers.get("x-shown", ""))[:_MOST_SHOWN]))
        visit = Visit(self._console, fields, cookies, shown)
        return await run_in_threadpool(self._respond, handler, visit, wants_json)

    def not_found(self, request: Request, error: Exception) -> Response:
        if "/" in request.url.path.removeprefix(self.root):  # A page's relative links would not work here.
            return PlainTextResponse("The console has no such page.", 404)
        return self._refuse(Visit(self._console, QueryParams(), {}), "the console has no such page", 404)

    def _respond(self, handler: Handler, visit: Visit, wants_json: bool) -> Response:
        try:
            result = handler(visit)
        except _REFUSALS as error:
            if wants_json:
                return JSONResponse({"fault": str(error)}, _status_of(error))
            return self._refuse(visit, str(error), _status_of(error))
        if isinstance(result, Page):
            return self._render(visit, result)
        if isinstance(result, Response):
            return result
        response = (
            JSONResponse({"notice": result.notice, "address": result.address})
            if wants_json
            else RedirectResponse(result.address, 303)
        )
        for name, value in result.cookies.items():
            response.set_cookie(name, quote(value, safe=""), path=self.root, httponly=True)
        return response

    def _refuse(self, visit: Visit, message: str, status: int) -> Response:
        return self._render(visit, Page("refusal.html", {"message": message, "status": status}, status))

    def _render(self, visit: Visit, page: Page) -> Response:
        journal, waiting = self._console.journal, 0
        with suppress(JournalError):  # The doctor's page must open on a journal whose tables do not.
            if engine := self._console.engine():
                waiting = len(engine.questions(limit=questions.MOST_COUNTED + 1))
        html = self._templates.get_template(page.template).render(
            location=journal.location,
            read_only=self._console.read_only,
            now=Now(journal.clock.now(), visit.zone),
            open_questions=waiting,
            most_counted=questions.MOST_COUNTED,
            is_current=visit.is_current,
            fields=dict(visit.fields),
            signature=visit.cookies.get("by", ""),
            **page.context,
        )
        return HTMLResponse(html, page.status)


def _status_of(error: Exception) -> int:
    if isinstance(error, BadRequest):
        return error.status
    if isinstance(error, RunNotFound):
        return 404
    return 503 if isinstance(error, JournalError) and not isinstance(error, Unstorable) else 422
