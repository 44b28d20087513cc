"""Small things that the tests of runs and workers share."""

import asyncio
from pathlib import Path

from flowkit import action
from tools.harness.processes import eventually, python

calls = []
"""What actions have done in this process, in order."""


@action
async def note(what: str) -> str:
    calls.append(what)
    return what


def parked(handle, status="suspended"):
    eventually(lambda: handle.status() == status)
    return handle


def statuses(handle):
    return {step.name: step.status for step in handle.steps()}


def events_of(engine, tag, run=None):
    stream = None if run is None else f"run/{run}"
    return [record.event for record in engine.journal.events(types=[f"flow.{tag}"], stream=stream)]


def worker_process(location, declaration, serving="engine.serve()", **options):
    """Start a process that serves every flow and action of the module that holds a declaration."""
    source = f"""
        import asyncio, sys, {declaration.code.__module__} as module
        from flowkit import Action, Engine, Flow

        flows = [value for value in vars(module).values() if isinstance(value, Action | Flow)]
        engine = Engine(sys.argv[1], flows=flows, **{options!r})
        {serving}
    """
    return python(source, location)


async def appears(*paths):
    while not any(Path(path).exists() for path in paths):
        await asyncio.sleep(0.005)


def write_line(trace, line):
    """Leave a mark that other processes can read, and that survives a kill."""
    with Path(trace).open("a") as file:
        file.write(f"{line}\n")


def lines_of(trace):
    return Path(trace).read_text().splitlines() if Path(trace).exists() else []
