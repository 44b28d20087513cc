"""Saying something from a flow. The activity and the step's result are written in one commit."""

from collections.abc import Sequence

from msgspec import Struct

from flowkit import Node, step
from flowkit.extending import Suspend, wait_action
from journal import Transaction, WriteTransaction
from projections import square as facts
from projections.flows import runs
from projections.square.model import name_key
from projections.square.origins import Origin, record_origin
from square.addressing import mentions_in
from square.admission import Utterance
from square.errors import SquareError
from square.flows.reactions import react
from square.limits import DEFAULT_TIMINGS, MAX_MENTIONS
from square.results import Activity
from square.rules import topics
from square.rules.names import check_name
from square.rules.written_mentions import FoundMentions
from square.waking import wake_audience
from square.writing import operations
from square.writing.speaking import admit_say, land_say

__flowkit_library__ = True

DEPTH_LABEL = "square.depth"


class Said(Struct, frozen=True):
    """What a flow has said, whom it reached, and the mentions that came to nothing."""

    activity: Activity
    reached: tuple[str, ...]
    absent: tuple[str, ...]


def say(
    name: str,
    body: str,
    *,
    to: Sequence[str] = (),
    reply: str | None = None,
    bell: bool = False,
    no_mention: bool = False,
) -> Node[Said]:
    """Speak as `name`, which joins if it is not standing. It is said exactly once, whatever crashes.

    It mentions those in `to`, and those that the body names with `@` unless `no_mention` is set.
    Whoever of them is not standing is reported in the result, and does not fail the step. While the
    square is held or throttled, the run waits.
    """
    return wait_action("say", _say, Said)(name, body, as_list(to), reply, bell, no_mention)


def _say(
    _: object, name: str, body: str, to: Sequence[str], reply: str | None, bell: bool, no_mention: bool
) -> Said:
    tx = step().tx
    join_from_flow(tx, name)
    found = FoundMentions([], [], []) if no_mention or bell else mentions_in(tx, body)
    present, absent = split_by_standing(tx, to)
    listed = set(map(name_key, present))
    written = [one for one in found.names if name_key(one) not in listed]
    room = max(0, MAX_MENTIONS - len(listed))
    utterance = Utterance(
        body, mentions=(*present, *written[:room]), no_mention=True, bell=bell, reply=reply, force=True
    )
    said = speak(name, utterance)
    missed = [one for one in (*found.unknown, *found.unclear, *written[room:]) if one not in said.reached]
    return Said(said.activity, said.reached, tuple(dict.fromkeys((*absent, *missed, *said.absent))))


def as_list(to: Sequence[str]) -> Sequence[str]:
    """Take one name as a list of one. Anything else may be a reference, which cannot be looked into yet."""
    return [to] if isinstance(to, str) else to


def join_from_flow(tx: WriteTransaction, name: str) -> None:
    """Attach the square's tables to a flow's transaction, and join under `name` unless it is standing."""
    if not facts.is_built(tx):
        raise SquareError(
            "not_found", "the engine's journal holds no square: call Square.build on the same location first"
        )
    tx.attach(projections=[facts.PROJECTION])
    operations.join(tx, name)


def split_by_standing(tx: Transaction, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divide names into those that are standing and those that are not."""
    for name in names:
        check_name(name)
    standing = set(map(name_key, facts.standing_names(tx)))
    present = [name for name in names if name_key(name) in standing]
    return present, [name for name in names if name_key(name) not in standing]


def speak(
    name: str, utterance: Utterance, *, question: str = "", to: Sequence[str] = (), task: bool = False
) -> Said:
    """In a step's transaction, land a say with its origin, or suspend until the square allows one."""
    current = step()
    tx = current.tx
    try:
        expressed = land_say(tx, admit_say(tx, name, utterance), react)
    except SquareError as refusal:
        if refusal.code == "held":
            raise Suspend("square", topic=topics.RESUMED, detail=refusal.message) from None
        if refusal.code in ("throttled", "bell_quota"):
            until = tx.now + int(refusal.facts["retry_after_ms"])
            raise Suspend("square", topic=topics.RESUMED, until=until, detail=refusal.message) from None
        raise
    activity = expressed.activity
    depth = _depth_of(tx, current.run_id)
    record_origin(
        tx, Origin(activity.index, current.run_id, current.address, depth, question, tuple(to), task)
    )
    gone, reached = expressed.reply_author_not_here, tuple(one.name for one in expressed.audience)
    current.after_commit(lambda journal: wake_audience(journal, expressed, DEFAULT_TIMINGS))
    return Said(activity, reached, (gone,) if gone else ())


def _depth_of(tx: Transaction, run: str) -> int:
    """Return the depth of a run's root, so that a child run cannot restart the count."""
    started = runs.admission(tx, run)
    while started.parent is not None:
        started = runs.admission(tx, started.parent)
    return int(started.labels.get(DEPTH_LABEL, 0))
