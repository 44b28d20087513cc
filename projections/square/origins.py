"""Which activities were made by flows. Each such activity has a stream of one event, found by its name."""

from journal import Event, Transaction, WriteTransaction
from projections.square.head import header


class Origin(Event, tag="square.origin", omit_defaults=True):
    """A flow made this activity."""

    index: int
    run: str = ""
    step: str = ""
    """The run and the step that said it. A notice, such as of an unclear answer, has neither."""
    depth: int = 0
    """How many runs, each started by a mention from the one before, led to it."""
    question: str = ""
    to: tuple[str, ...] = ()
    """Who may answer, if it is a question."""
    task: bool = False
    """Whether that question is a task, which only a reply marked as its result answers."""
    about: int | None = None
    """For a notice that asks again: the question's index. A reply to either is an answer."""


def origin_of(tx: Transaction, index: int) -> Origin | None:
    """Return where an activity came from, if a flow made it."""
    records = tx.events(stream=_stream(tx, index), types=[Origin])
    return next((record.event for record in records if isinstance(record.event, Origin)), None)


def record_origin(tx: WriteTransaction, origin: Origin) -> None:
    """Note that a flow has made an activity."""
    tx.append(_stream(tx, origin.index), origin)


def _stream(tx: Transaction, index: int) -> str:
    return f"square/{header(tx).built}/act/{index}"
