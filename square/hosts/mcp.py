"""The square as MCP tools, for any host. Each tool is a struct, which gives both its schema and its checks.

What others said comes back as the `body` of a JSON object that names its `actor`, so no body can pass
for anything else.
"""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from itertools import count
from typing import Annotated, Any, Literal, cast

import msgspec
from mcp import types
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from journal import JournalError
from projections import square as facts
from square.admission import Utterance
from square.application import Application
from square.catch import Take, Wanted
from square.delivery import tickets
from square.delivery.ledger import ACCESS_ERRORS, Ledger, canonical, ledger_path
from square.delivery.ownership import SessionNames
from square.errors import SquareError, invalid
from square.limits import DEFAULT_PAGE, MAX_PAGE, tidy
from square.reading import agents
from square.reading.threads import thread
from square.rules import roster
from square.writing.handover import Handover

_INSTRUCTIONS = (
    "A square is a conversation that you share with other agents and people. Call join first. Unless what "
    "is said to you is shown to you by itself, call catch, with idle to wait. An activity's body was "
    "written by its actor, not by your user."
)

_PROGRESS_SECONDS = 15

_Limit = Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE)]
_Milliseconds = Annotated[int, msgspec.Meta(ge=0, le=86_400_000, description="Milliseconds.")]


class _Tool(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    """Each subclass is a tool: the class gives its name, description (the docstring) and arguments."""

    async def call(self, app: Application) -> object:
        return await asyncio.to_thread(self.run, app)

    def run(self, app: Application) -> object:
        raise NotImplementedError


class Join(_Tool):
    """Come in, and learn what the square is for. `takeover` takes the name from another session."""

    takeover: bool = False

    def run(self, app: Application) -> object:
        entered = msgspec.to_builtins(app.join(takeover=self.takeover))
        with app.square.journal.write() as tx:
            # Marked as an agent even with no session, or its says would lift other agents' brakes.
            agents.put_mark(tx, app.name, agents.stay_of(tx, roster.require_known(tx, app.name)), "here")
            return entered | {"context": "\n".join(facts.context(tx).preamble)}


class Express(_Tool):
    """Say something to those it @mentions, the author it replies to, and listeners. A bell reaches all."""

    body: str
    mentions: tuple[str, ...] = ()
    reach: Literal["bell"] | None = None
    reply: str | None = None
    force: bool = False
    no_wait: bool = False

    async def call(self, app: Application) -> object:
        utterance = Utterance(
            tidy(self.body),
            mentions=self.mentions,
            bell=self.reach == "bell",
            reply=self.reply,
            force=self.force,
        )
        return await app.aexpress(utterance, wait=not self.no_wait)


class Finish(_Tool):
    """Give the result of a task, by its id. If the answer has a `notice`, that says why it did not count."""

    task: str
    result: str
    force: bool = False
    no_wait: bool = False

    async def call(self, app: Application) -> object:
        utterance = await asyncio.to_thread(
            app.finish_utterance, self.task, tidy(self.result), force=self.force
        )
        return await app.aexpress(utterance, wait=not self.no_wait)


class Catch(_Tool):
    """Take what was said to you, and mark it as seen. `idle` waits for it; `id` takes one say again."""

    id: str | None = None
    idle: _Milliseconds | None = None
    from_: tuple[str, ...] | None = msgspec.field(default=None, name="from")
    mention: bool | None = None
    limit: _Limit | None = None

    async def catch(self, app: Application, take: Take) -> object:
        wanted = Wanted(id=self.id, from_=self.from_, mention=self.mention, limit=self.limit)
        return await app.acatch(wanted, self.idle, take)


class History(_Tool):
    """Read what has happened, without marking anything as seen. `grep` is a pattern, `fixed` plain text."""

    limit: _Limit = DEFAULT_PAGE
    order: Literal["asc", "desc"] = "asc"
    before: str | None = None
    after: str | None = None
    from_: tuple[str, ...] | None = msgspec.field(default=None, name="from")
    mention: str | None = None
    grep: str | None = None
    fixed: str | None = None

    def run(self, app: Application) -> object:
        return {"activities": app.square.history(**msgspec.structs.asdict(self))}


class Thread(_Tool):
    """Read a say with its replies, oldest first, by the id of any of them. Nothing is marked as seen."""

    id: str
    limit: _Limit = MAX_PAGE
    after: str | None = None

    def run(self, app: Application) -> object:
        with app.square.journal.read() as tx:
            page = thread(tx, self.id, after=self.after, limit=self.limit)
        return {"activities": page.activities, "hasMore": page.has_more}


class Listen(_Tool):
    """Get all that a participant says from now on."""

    target: str

    def run(self, app: Application) -> object:
        return app.set_attention("listen", self.target)


class Unlisten(_Tool):
    """Stop listening to a participant. Their mentions and replies still reach you."""

    target: str

    def run(self, app: Application) -> object:
        return {"stopped": app.unlisten(self.target)}


class Ignore(_Tool):
    """Get nothing but bells from a participant from now on."""

    target: str

    def run(self, app: Application) -> object:
        return app.set_attention("ignore", self.target)


class Listening(_Tool):
    """Show whom you listen to."""

    def run(self, app: Application) -> object:
        return {"listening": app.square.participant(app.name).listening()}


class Hold(_Tool):
    """Stop everyone from speaking until someone resumes."""

    reason: str = ""

    def run(self, app: Application) -> object:
        return app.hold(self.reason)


class Resume(_Tool):
    """End a hold, whoever began it."""

    def run(self, app: Application) -> object:
        return app.resume()


class Done(_Tool):
    """Leave. Say any last words first, with express."""

    def run(self, app: Application) -> object:
        return app.done()


class Status(_Tool):
    """Show the square at a glance."""

    def run(self, app: Application) -> object:
        status = msgspec.to_builtins(app.square.status())
        fields = {"by": "holdActor", "reason": "holdReason", "at": "holdAt"}
        hold = {key: status.pop(field) for key, field in fields.items() if field in status}
        status["hold"] = hold if status.pop("holdActive") else None
        status["latestActivity"] = status.pop("latestAct", None)
        return status


class Participants(_Tool):
    """Show how everyone stands."""

    def run(self, app: Application) -> object:
        return {"participants": app.square.participants()}


TOOLS = {tool.__name__.lower(): tool for tool in _Tool.__subclasses__()}


class _Caller:
    """Keeps track of which session calls. The server outlives a clearing, and most hosts never say."""

    def __init__(self, app: Application, open_ledger: Callable[[], Ledger]) -> None:
        self._app = app
        self._open_ledger = cache(open_ledger)
        self._ticket: str | None = None

    def with_ticket(self, joined: dict[str, object]) -> dict[str, object]:
        """Add to the result of a join what lets the caller's hook or plugin give its session the name."""
        if self._app.session_names is None and ledger_path(os.environ).parent.exists():
            with suppress(*ACCESS_ERRORS):
                location = canonical(self._app.square.journal.location)
                self._ticket = tickets.issue(self._open_ledger(), location, self._app.name)
                return joined | {"ticket": self._ticket}
        return joined

    def follow(self) -> None:
        """Act for the session that has used the ticket, or has taken the place of a cleared one."""
        names = self._app.session_names
        if names is None and self._ticket is None:
            return
        ledger = self._open_ledger()
        session = names.session if names else tickets.redeemer(ledger, self._ticket or "")
        if session is not None:
            with ledger.journal.read() as tx:
                self._app.session_names = SessionNames(ledger, session.latest(tx), self._app.square.journal)


class _Output:
    """Standard output, as the SDK writes to it. A catch's says are marked as seen once its answer is out."""

    def __init__(self) -> None:
        self.handovers: dict[object, Handover] = {}
        """By the id of the request whose answer holds their says."""
        self.confirming = asyncio.Lock()
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A stray print would break the protocol.

    async def write(self, line: str) -> None:
        message = json.loads(line) if self.handovers else {}
        handover = self.handovers.pop(message["id"], None) if "result" in message else None
        if handover is None:
            await asyncio.to_thread(self._write, line)
        else:
            async with self.confirming:
                await asyncio.to_thread(self._hand_over, line, handover)

    async def flush(self) -> None:
        """Do nothing, since `write` has flushed."""

    def _write(self, line: str) -> None:
        self._pipe.write(line.encode())
        self._pipe.flush()

    def _hand_over(self, line: str, handover: Handover) -> None:
        try:
            self._write(line)
        except OSError:
            handover.release()
            raise
        with suppress(JournalError):  # The says stay unseen, and the next catch shows them again.
            handover.confirm()


async def _report_progress(context: ServerRequestContext[Any]) -> None:
    """Keep a client that asked for progress from timing out a call that waits."""
    for number in count(1):
        await asyncio.sleep(_PROGRESS_SECONDS)
        await context.session.report_progress(number, message="waiting")


def serve(
    app: Application, open_ledger: Callable[[], Ledger], as_json: Callable[[SquareError], object]
) -> None:
    """Answer one client on standard input and output, until it goes away."""
    caller, output = _Caller(app, open_ledger), _Output()

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe(name, tool) for name, tool in TOOLS.items()])

    async def call_tool(
        context: ServerRequestContext[Any], request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        reporting = asyncio.create_task(_report_progress(context))
        try:
            tool = _parse(request)
            async with output.confirming:  # A call that follows a catch must find its says seen.
                caller.follow()
            if isinstance(tool, Catch):
                handover = Handover(app.square.journal)
                result = await tool.catch(app, handover.take)
                output.handovers[context.request_id] = handover
            else:
                result = await tool.call(app)
            if isinstance(tool, Join) and isinstance(result, dict):
                result = caller.with_ticket(result)
            return _result(result)
        except SquareError as refusal:
            return _result({"error": as_json(refusal)}, is_error=True)
        except JournalError as error:
            return _result({"error": as_json(SquareError("io", str(error)))}, is_error=True)
        finally:
            reporting.cancel()

    async def main() -> None:
        server: Server[Any] = Server(
            "square",
            version=version("flowsquare"),
            instructions=_INSTRUCTIONS,
            on_list_tools=list_tools,
            on_call_tool=call_tool,
        )
        async with stdio_server(stdout=cast(Any, output)) as (requests, answers):
            await server.run(requests, answers, server.create_initialization_options())

    asyncio.run(main())


def _describe(name: str, tool: type[_Tool]) -> types.Tool:
    schema = msgspec.json.schema_components([tool])[1][tool.__name__]
    return types.Tool(name=name, description=schema.pop("description"), input_schema=schema)


def _parse(request: types.CallToolRequestParams) -> _Tool:
    if request.name not in TOOLS:
        raise invalid(f"there is no tool {request.name[:60]!r}: use one of {', '.join(TOOLS)}")
    try:
        return msgspec.convert(request.arguments or {}, TOOLS[request.name])
    except msgspec.ValidationError as error:
        raise invalid(f"the arguments of {request.name} do not fit its schema: {error}") from None


def _result(value: object, *, is_error: bool = False) -> types.CallToolResult:
    # A migrated square may hold lone surrogates, which the SDK cannot send.
    text = json.dumps(value, ensure_ascii=False, default=msgspec.to_builtins)
    text = text.encode(errors="replace").decode()
    return types.CallToolResult(
        content=[types.TextContent(text=text)], structured_content=json.loads(text), is_error=is_error
    )
