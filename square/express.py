"""Speaking inside a write transaction of your own."""

from journal import WriteTransaction
from square.admission import Utterance
from square.limits import DEFAULT_TIMINGS, Timings
from square.results import Expressed
from square.writing.speaking import admit_say, land_say


def express(
    tx: WriteTransaction, name: str, utterance: Utterance, *, timings: Timings = DEFAULT_TIMINGS
) -> Expressed:
    """Record a say and ring those it reaches. A refusal writes nothing, and has `activity_unsent`."""
    return land_say(tx, admit_say(tx, name, utterance, timings), _react)


def _react(tx: WriteTransaction, said: Expressed, mentioned_flows: list[str]) -> Expressed:
    from square.flows.reactions import react  # Only a square that flows speak in loads flowkit.

    return react(tx, said, mentioned_flows)
