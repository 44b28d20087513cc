"""Passing values through a run, to see what its steps are given."""

from flowkit import Action, action, wait_for
from flowkit.testing import TestEngine
from tests.support.running import parked


def as_seen(kind, value):
    """Return a value as a step's argument, and as that step's result in a first run and in a replay."""
    seen = []
    echo = Action.declare("echo", payload={"value": kind}, success=kind)

    echo(value)  # A refusal is clearer here than in a run that never parks.

    @action(name="relay")
    async def relay() -> None:
        seen.append(await echo(value))
        await wait_for("go")

    with TestEngine(implementations=[echo.implement(lambda value: seen.append(value) or value)]) as engine:
        handle = parked(engine.start(relay()))
        engine.signal(handle.id, "go")
        handle.result()
    assert len(seen) == 3
    return seen


def caught_in(raises):
    """Return what an action's code catches from a step in its first run, and what in its replay."""
    caught = []
    raising = action(raises, name="raising")

    @action
    async def catching() -> None:
        try:
            await raising()
        except Exception as error:
            caught.append(error)
        await wait_for("go")

    with TestEngine() as engine:
        handle = parked(engine.start(catching()))
        engine.signal(handle.id, "go")
        handle.result()
    assert len(caught) == 2
    return caught
