"""The names of the topics that workers watch, and that steps wait on."""

SETTLED = "flows/settled"
"""Rung when any run ends or gets stuck."""

SCHEDULES = "flows/schedules"
"""Rung when someone has given a schedule something to start."""

_ENDED = "ended/"


def pool_topic(pool: str) -> str:
    """Rung when a run of this pool needs a worker."""
    return f"flows/pool/{pool}"


def worker_topic(worker: str) -> str:
    """Rung when something happens to a run that this worker owns."""
    return f"flows/worker/{worker}"


def ending_topic(run: str) -> str:
    """Woken for steps, and rung for the readers of its streams, when this run ends."""
    return _ENDED + run


def awaited_on(topic: str) -> str | None:
    """Return the run whose ending wakes a topic, if it is such a topic."""
    return topic.removeprefix(_ENDED) if topic.startswith(_ENDED) else None


def resume_topic(run: str) -> str:
    """Woken when someone resumes this run."""
    return f"resumed/{run}"


def signal_topic(run: str, name: str) -> str:
    """Woken when this run gets this signal."""
    return f"signal/{len(run)}/{run}/{name}"


def message_topic(run: str, name: str) -> str:
    """Woken when a message of this name joins this run's queue."""
    return f"message/{len(run)}/{run}/{name}"
