"""A web app that starts refunds and takes approvals, while a separate worker runs them.

    pip install fastapi uvicorn
    export FLOWKIT_JOURNAL=refunds.journal
    flowkit worker examples/fastapi_app.py &
    uvicorn --app-dir examples fastapi_app:app

Then try it at http://127.0.0.1:8000/docs. Either process may be stopped and started at any time.
A token is an address and no secret, so put your own sign-in in front of these routes.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, PositiveInt

from flowkit import Engine, FlowError, Node, action, confirm, done, flow, step

# The flow, which only the worker runs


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


# The web app


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Engine]]:
    async with Engine(os.environ["FLOWKIT_JOURNAL"], flows=[review], worker=False) as engine:
        yield {"engine": engine}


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
