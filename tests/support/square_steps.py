"""Running one step of a trace through the library, and describing its result as a trace does."""

from projections import square as facts
from square import SquareError
from square.rules.names import parse_id

COMPARED_FACTS = [
    "reason",
    "activity_unsent",
    "holder",
    "hold_reason",
    "retry_after_ms",
    "pending",
    "summaries",
    "activity_id",
    "activity_exists",
]


def take_step(square, op, name, args):
    before = revision(square)
    try:
        return perform(square, op, square.participant(name), args, before)
    except SquareError as refusal:
        assert revision(square) == before
        told = {key: refusal.facts[key] for key in COMPARED_FACTS if key in refusal.facts}
        if told.get("reason") in ("invalid_reply", "invalid_done_body"):
            del told["reason"]  # The traces do not record these.
        return {"error": refusal.code, **told}


def revision(square):
    with square.journal.read() as tx:
        return facts.header(tx).revision


def perform(square, op, who, args, before):
    args = {"from_" if key == "from" else key: value for key, value in args.items()}
    if op == "history":
        return {"indexes": [activity.index for activity in who.history(**args)]}
    if op == "catch":
        caught = who.catch(**args)
        return {
            "caught": [activity.index for activity in caught.activities],
            "remaining": caught.remaining,
            "cursor": parse_id(caught.consumed_through),
            "changed": revision(square) != before,
        }
    result = getattr(who, op)(**args)
    told = {"index": result.activity and result.activity.index}
    if op == "join":
        told["name"] = result.participant
    elif op == "hold":
        told["reason"] = result.activity.body
    elif op == "express":
        told["mentions"] = list(result.activity.mentions)
        told["audience"] = [{"name": one.name, "route": one.route} for one in result.audience]
        if result.reply_author_not_here:
            told["reply_author_not_here"] = result.reply_author_not_here
    return told
