"""A web app that starts refunds and takes approvals and streams replies, while a separate worker runs them.

    pip install fastapi uvicorn
    export FLOWKIT_JOURNAL=refunds.journal
    flowkit worker examples/fastapi_app.py &
    uvicorn --app-dir examples fastapi_app:app

Then try it at http://127.0.0.1:8000/docs. Either process may be stopped and started at any time.
`curl -N http://127.0.0.1:8000/replies/reply-7/text` follows the reply to order 7 as it is written.
A token is an address and no secret, so put your own sign-in in front of these routes.
"""

import asyncio
import json
import os
import re
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, PositiveInt

from flowkit import Engine, FlowError, Node, StreamItem, action, confirm, done, flow, step

# The flows, which only the worker runs


class Refund(BaseModel):
    order: str
    cents: PositiveInt


@action
def describe(refund: Refund) -> str:
    return f"{refund.cents / 100:.2f} for order {refund.order}"


@action(tier="irreversible")
def pay_back(refund: Refund) -> str:
    step().log.info("paying", order=refund.order)
    return f"refunded {refund.order}"


@flow
def review(refund: Refund) -> Node[str]:
    return confirm("Pay this refund?", context=describe(refund).output).branch(
        lambda approved: approved, then=pay_back(refund), otherwise=done("declined")
    )


@action
async def write_reply(refund: Refund) -> str:
    """A model's tokens would be written in the same way."""
    text = f"Dear customer,\n\nwe are looking into order {refund.order}, and will write again soon."
    for word in re.findall(r"\s*\S+", text):
        step().stream("text").write(word)
        await asyncio.sleep(0.02)
    return text


# The web app


def set_on_stop_signal(stopping: asyncio.Event) -> None:
    """The server waits for open responses before it ends the lifespan, so streams must hear of it sooner."""
    loop = asyncio.get_running_loop()

    def hear(servers_handler: Callable[..., object], *arguments: object) -> None:
        loop.call_soon_threadsafe(stopping.set)
        servers_handler(*arguments)

    if threading.current_thread() is threading.main_thread():  # A test client runs the app in another.
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, partial(hear, handler))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    set_on_stop_signal(stopping := asyncio.Event())
    async with Engine(os.environ["FLOWKIT_JOURNAL"], flows=[review], worker=False) as engine:
        yield {"engine": engine, "stopping": stopping}


def engine_of(request: Request) -> Engine:
    engine: Engine = request.state.engine
    return engine


app = FastAPI(title="Refunds", lifespan=lifespan)
Flows = Annotated[Engine, Depends(engine_of)]


class Answer(BaseModel):
    value: Any
    by: str = ""


@app.exception_handler(FlowError)
async def refused(request: Request, error: FlowError) -> JSONResponse:
    statuses = {"run_not_found": 404, "answer_not_open": 409, "execution_identity_conflict": 409}
    return JSONResponse({"detail": str(error)}, statuses.get(error.code, 400))


@app.post("/refunds", status_code=202)
async def start_refund(refund: Refund, engine: Flows) -> dict[str, str]:
    """The order names the run, so a request that is sent twice pays once."""
    handle = await engine.astart(review(refund), id=f"refund-{refund.order}")
    return {"id": handle.id}


@app.get("/refunds/{id:path}")
def show_refund(id: str, engine: Flows) -> dict[str, Any]:
    handle = engine.handle(id)
    outcome = handle.poll()
    if outcome is None:
        return {"status": "under way", "result": None}
    return {"status": outcome.status, "result": outcome.value}


@app.get("/questions")
def list_questions(engine: Flows) -> Any:
    return msgspec.to_builtins(engine.questions())


@app.post("/questions/{token}", status_code=204)
async def answer_question(token: str, answer: Answer, engine: Flows) -> None:
    """Checking first keeps a bad answer from using up one of the question's attempts."""
    if fault := engine.question(token).rejection_reason(answer.value):
        raise HTTPException(422, fault)
    await engine.aanswer(token, answer.value, by=answer.by)


@app.post("/replies", status_code=202)
async def start_reply(refund: Refund, engine: Flows) -> dict[str, str]:
    handle = await engine.astart(write_reply(refund), id=f"reply-{refund.order}")
    return {"id": handle.id}


@app.get("/replies/{id:path}/text")
async def follow_reply(
    id: str, request: Request, engine: Flows, last_event_id: Annotated[int, Header()] = 0
) -> StreamingResponse:
    """Server-sent events. A browser's `EventSource` reconnects by itself, and goes on where it was."""
    items = engine.handle(id).astream("text", str, after=last_event_id)
    return StreamingResponse(
        as_events(items, request.state.stopping),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-store"},
    )


async def as_events(items: AsyncIterator[StreamItem[str]], stopping: asyncio.Event) -> AsyncIterator[str]:
    """Only the event `end` says that there is no more. A server that stops just ends the response."""
    coming, stopped = asyncio.ensure_future(anext(items, None)), asyncio.create_task(stopping.wait())
    try:
        while True:
            await asyncio.wait([coming, stopped], return_when=asyncio.FIRST_COMPLETED)
            if stopped.done():
                return
            if (item := coming.result()) is None:
                yield "event: end\ndata: {}\n\n"
                return
            coming = asyncio.ensure_future(anext(items, None))
            # As JSON, text has no line breaks that could pass for a field or for another event.
            yield f"id: {item.offset}\ndata: {json.dumps(dict(item))}\n\n"
    finally:
        coming.cancel()
        stopped.cancel()
