"""Children that succeed although their parent has given them up, and whose calls have an undo.

A child may end before its parent has read the result. And an action of another pool runs as a child, whose
thread goes on after a cancel. So a parent with such a call unwinds even if it has armed nothing: it waits for
its children, and then records the results that it has missed, together with their undos. It does the same
before it completes and hands its undos to a parent of its own.
"""

from msgspec import Raw

from flowkit.engine.execution.late_results import UNREACHED, LateResults, Planner
from flowkit.engine.steps.doubts import codec_of, in_doubt
from flowkit.engine.steps.run import ActiveRun
from journal import Transaction
from projections.flows import History, Status, StepRecord, runs
from projections.flows import events as e


def unread_children(history: History) -> list[StepRecord]:
    """Return the steps that have an undo to arm if their children have succeeded."""
    return [
        step
        for step in history.steps.values()
        if step.has_undo and not step.settled and not step.address.startswith(e.UNDO_PREFIX)
    ]


async def arm_undos(run: ActiveRun, late: LateResults, plan: Planner) -> tuple[e.StepWaiting, ...]:
    """Once the children have ended, arm their undos. Return the doubts of those that cannot be found."""
    history, results = run.history, []
    with run.services.journal.read() as tx:
        for step in unread_children(history):
            if step.resolution and step.resolution.error:  # A person has undone it.
                run.writer.record(e.StepFailed(step.address, step.resolution.error))
            elif step.child and (result := _result_of(tx, step.child)) is not None:
                results.append(e.StepCompleted(step.address, result))
    unreached = [history.steps[address] for address in sorted(await late.record(results, plan))]
    doubts = tuple(in_doubt(step.address, step.name, codec_of(run, step), UNREACHED) for step in unreached)
    run.writer.record(*doubts)
    return doubts


def _result_of(tx: Transaction, child: str) -> Raw | None:
    """Return a child's result, or that of the action which it stands for if that outlived a cancel."""
    if (found := runs.find(tx, child)) is None:
        return None
    if isinstance(outcome := runs.outcome(tx, found), e.RunCompleted):
        return outcome.value
    if found.status is not Status.CANCELLED:
        return None
    history = History.read(tx, found)
    if history.undos or history.plan is None:
        return None
    root = history.steps.get(history.plan.outline[-1].key)
    return root.completion.value if root and root.name == found.flow and root.completion else None
