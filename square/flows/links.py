"""Finding the step that made an activity, and the activities that a run made."""

from contextlib import suppress

import msgspec

from journal import Event, Transaction
from projections.flows.events import QuestionAsked, StepCompleted, StepStarted, stream_of
from projections.square import origins
from projections.square.origins import Origin
from square.flows.asking import ACTIVITY_LABEL
from square.flows.speaking import Said
from square.rules.names import parse_id


def origin_of(tx: Transaction, index: int) -> Origin | None:
    """Return the `run` and the `step` that made an activity, if a step did."""
    origin = origins.origin_of(tx, index)
    return origin if origin and origin.run else None


def activities_of(tx: Transaction, run: str, *, after: int = 0, through: int | None = None) -> dict[str, int]:
    """Return, by step address, the index of the activity that each of a run's steps has made.

    Rounds reuse addresses, so give the positions between which one round lies.
    """
    saying: set[str] = set()
    indexes: list[int] = []
    kinds: list[type[Event]] = [StepStarted, StepCompleted, QuestionAsked]
    for record in tx.events(stream=stream_of(run), after=after, through=through, types=kinds):
        match record.event:
            case StepStarted(step=address, name="say"):
                saying.add(address)
            case StepCompleted(step=address, value=value) if address in saying:
                with suppress(msgspec.ValidationError):  # Someone's own action may be named `say` too.
                    indexes.append(msgspec.json.decode(value, type=Said).activity.index)
            case QuestionAsked(labels=labels) if ACTIVITY_LABEL in labels:
                indexes.append(parse_id(labels[ACTIVITY_LABEL]))
    found = (origin_of(tx, index) for index in indexes)
    return {origin.step: origin.index for origin in found if origin and origin.run == run}
