"""Small things that the tests of runs and workers share."""

from pathlib import Path

from flowkit import action
from tests.processes import eventually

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


def write_line(trace, line):
    """Leave a mark that other processes can read, and that survives a kill."""
    with Path(trace).open("a") as file:
        file.write(f"{line}\n")


def lines_of(trace):
    return Path(trace).read_text().splitlines() if Path(trace).exists() else []
