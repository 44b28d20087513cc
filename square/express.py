"""Speaking inside a write transaction of your own."""

from journal import WriteTransaction
from projections.square.model import Act
from square.admission import Utterance
from square.limits import DEFAULT_TIMINGS, Timings
from square.results import Expressed
from square.writing.speaking import admit_say, land_say


def express(
    tx: WriteTransaction, name: str, utterance: Utterance, *, timings: Timings = DEFAULT_TIMINGS
) -> Expressed:
    """Record a say and ring those it reaches. A refusal writes nothing, and has `activity_unsent`."""
    return land_say(tx, admit_say(tx, name, utterance, timings), _take_answer)


def _take_answer(tx: WriteTransaction, reply: Act) -> Expressed | None:
    from square.flows.reactions import take_answer  # Only a square that flows speak in loads flowkit.

    return take_answer(tx, reply)
