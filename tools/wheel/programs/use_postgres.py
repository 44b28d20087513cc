"""A run is kept in the database whose URL is in FLOWKIT_JOURNAL."""

import os

from flowkit import Engine, action


@action
def double(number: int) -> int:
    return 2 * number


with Engine(os.environ["FLOWKIT_JOURNAL"]) as engine:
    engine.run(double(21), id="job-1")

with Engine(os.environ["FLOWKIT_JOURNAL"], worker=False) as engine:
    assert engine.handle("job-1").result() == 42
