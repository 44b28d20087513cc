"""Reading a body's mentions for the command, MCP, the console and flows, before `admission` checks it."""

from msgspec.structs import replace

from journal import Transaction
from projections import square as facts
from square.admission import Utterance, not_in_square
from square.errors import SquareError, invalid
from square.limits import check_text, trim
from square.rules import roster, written_mentions
from square.rules.written_mentions import AT_SIGNS, FoundMentions


def mentions_in(tx: Transaction, body: str) -> FoundMentions:
    """Scan a body. A name that has left counts as unknown, and is never taken for a shorter one."""
    check_text(body, "the body")
    if not any(sign in body for sign in AT_SIGNS):
        return FoundMentions([], [], [])
    is_standing = {fact.name: fact.joined for fact in facts.roster(tx)}
    found = written_mentions.scan(body, list(is_standing))
    return FoundMentions(
        [name for name in found.names if is_standing[name]],
        [name for name in found.names if not is_standing[name]] + found.unknown,
        [name for name in found.unclear if is_standing[name]],
    )


def with_written_mentions(
    tx: Transaction, name: str, utterance: Utterance, *, needs_audience: bool
) -> Utterance:
    """Return an utterance with its body's mentions spelt out, or refuse one that would miss someone."""
    if utterance.no_mention:
        return utterance
    try:
        roster.require_actor(tx, name)
        found = mentions_in(tx, utterance.body)
        if not utterance.bell:
            _require_all_reached(tx, found)
        has_audience = found.names or utterance.mentions or utterance.bell or utterance.reply
        if needs_audience and not has_audience and trim(utterance.body):
            raise invalid(
                "this is addressed to nobody: add an @name, --mention NAME, --reply ID or --bell, "
                "or --no-mention to reach listeners only",
                reason="explicit_reach_required",
            )
    except SquareError as refusal:
        refusal.facts["activity_unsent"] = True
        raise
    return replace(utterance, mentions=(*utterance.mentions, *found.names), no_mention=True)


def _require_all_reached(tx: Transaction, found: FoundMentions) -> None:
    if found.unknown:
        raise not_in_square(
            found.unknown, facts.standing_names(tx), roster.has_left(tx), reason="unmatched_mention"
        )
    if found.unclear:
        raise invalid(
            f"@{found.unclear[0]} may or may not be in a code fence: "
            "open and close each fence on a line of its own, or remove the stray one",
            reason="broken_fence",
            targets=found.unclear,
        )
