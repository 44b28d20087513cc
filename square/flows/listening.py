"""A flow as a participant: each say that reaches it starts one run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from flowkit.extending import MAX_ID_CHARACTERS, Declaration, Starter, Trigger, id_for_key
from journal import Journal, Transaction, WriteTransaction
from journal.common.names import name_fault
from projections import square as facts
from projections.square.model import Act, DirectedFilter
from projections.square.origins import origin_of
from square.errors import invalid
from square.flows.reactions import notify
from square.flows.speaking import DEPTH_LABEL
from square.limits import check_count
from square.results import Activity, activity_of
from square.rules import topics
from square.rules.names import activity_id, check_name
from square.tasks import question_origin
from square.waking import wake
from square.writing import operations

DEFAULT_MAX_DEPTH = 8

_UNSEEN = DirectedFilter(unseen_only=True)


def on_mention(
    name: str, flow: Declaration[[Activity], Any], *, max_depth: int = DEFAULT_MAX_DEPTH
) -> Trigger:
    """Make a flow or an action a participant, for `Engine(triggers=[...])`.

    Each say directed at `name` starts exactly one run on that `Activity`, in the same commit as its
    receipt. Flows that keep mentioning each other are stopped after `max_depth` runs in a row.
    """
    check_name(name)
    check_count(max_depth, "max_depth", most=10_000)
    try:
        flow.contract.signature.bind(None)
    except (AttributeError, TypeError):
        raise invalid(f"on_mention takes a flow whose one parameter is an Activity, not {flow!r}") from None
    return _MentionTrigger(name, flow, max_depth)


class _MentionTrigger:
    def __init__(self, name: str, flow: Any, max_depth: int) -> None:
        self.flows = (flow,)
        self.topics = (topics.inbox(name), topics.EVERYONE)
        self._name = name
        self._flow = flow
        self._max_depth = max_depth

    def prepare(self, journal: Journal) -> None:
        journal.attach(projections=[facts.PROJECTION])
        with journal.write() as tx:
            if facts.is_built(tx):
                operations.join(tx, self._name)

    def due_at(self, tx: Transaction) -> int | None:
        if not facts.is_built(tx):
            return None
        known = facts.participant(tx, self._name)
        has_mail = known is not None and known.unseen_count > 0 and facts.hold(tx) is None
        return tx.now if known is None or has_mail else None

    def fire(self, tx: WriteTransaction, start: Starter) -> Callable[[Journal], object] | None:
        if self.due_at(tx) is None:
            return None
        operations.join(tx, self._name)
        indexes = [head.index for head in facts.directed(tx, self._name, _UNSEEN).items]
        facts.mark_seen(tx, self._name, indexes, tx.now)
        notified: list[str] = []
        for say in facts.activities(tx, indexes):
            origin = origin_of(tx, say.index)
            depth = origin.depth + 1 if origin else 1
            asked = question_origin(tx, say.index)
            if origin and not origin.run and not (asked and asked.task):
                continue  # Only a notice that sends a task's result back asks for more work.
            if depth > self._max_depth:
                why = f"flows have answered each other {self._max_depth} times in a row (max_depth)"
                notice = notify(tx, self._name, f"Stopping here: {why}.", reply=say.index)
                notified += [one.name for one in notice.audience]
            else:
                start(self._flow(_storable(say)), id=self._id_for(tx, say), labels={DEPTH_LABEL: str(depth)})
        return partial(wake, names=notified) if notified else None

    def _id_for(self, tx: Transaction, say: Act) -> str:
        built = facts.header(tx).built
        id = f"{self._name}/{activity_id(say.index)}" + (f"~{built}" if built > 1 else "")
        return id_for_key("on_mention", ascii(id)) if name_fault(id, "an id", MAX_ID_CHARACTERS) else id


def _storable(say: Act) -> Activity:
    # A migrated body may hold a lone surrogate, which no run's input can.
    return activity_of(replace(say, body=(say.body or "").encode(errors="backslashreplace").decode()), "full")
