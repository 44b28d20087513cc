"""Whether a say is allowed. These are pure functions of facts and a time, which raise the first refusal."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from projections.square.model import Act, DirectedHead, Header, ParticipantFact, Time, name_key
from square.errors import SquareError, invalid, quoted
from square.limits import BELL_INTERVAL_MS, MAX_MENTIONS, MAX_NAME_CHARACTERS, Timings, check_text, trim
from square.rules import mentions
from square.rules.names import check_name, name_order
from square.rules.roster import require_standing

_PREVIEWS = 3


class _UtteranceOptions(Struct, frozen=True, kw_only=True):
    """The options of an utterance. They have their own class so that msgspec makes only them keyword-only."""

    mentions: tuple[str, ...] = ()
    no_mention: bool = False
    """Do not treat an `@` in the body as a mention."""
    bell: bool = False
    reply: str | None = None
    force: bool = False
    """Speak although there are unread says. It overrides no other refusal."""


class Utterance(_UtteranceOptions, frozen=True):
    """What someone asks to say. The options are those of `Participant.express`, with `mentions` a tuple."""

    body: str


def resolve_mentions(
    utterance: Utterance, standing: Sequence[str], has_left: Callable[[str], bool]
) -> tuple[str, ...]:
    """Check the body, and return the names mentioned: those in `mentions`, then those in the body."""
    check_text(utterance.body, "the body")
    if not trim(utterance.body):
        raise invalid("the body is blank: say something")

    spelling = {name_key(name): name for name in standing}
    mentioned: dict[str, None] = {}
    for name in utterance.mentions:
        if not isinstance(name, str) or len(name) <= MAX_NAME_CHARACTERS:
            check_name(name)
        if name_key(name) not in spelling:
            raise not_in_square([name], standing, has_left, reason="not_standing")
        _add_mentions(mentioned, [spelling[name_key(name)]])
    if not utterance.no_mention:
        matched, unmatched = mentions.scan(utterance.body, standing)
        _add_mentions(mentioned, matched)
        if unmatched and not utterance.bell:
            raise not_in_square(unmatched, standing, has_left, reason="unmatched_mention")

    if utterance.bell and mentioned:
        raise invalid(
            "a bell reaches everyone, so it cannot mention anyone: drop one or the other",
            reason="bell_mention_conflict",
        )
    return tuple(mentioned)


def require_may_speak(
    header: Header, speaker: ParticipantFact, hold: Act | None, *, bell: bool, now: int
) -> None:
    """Refuse a speaker who has left, or whom a hold, the cap or the bell quota stops."""
    require_standing(speaker)
    if hold:
        by = f" by @{hold.actor}" if hold.actor else ""
        why = f" for {quoted(hold.body)}" if hold.body else ""
        raise SquareError(
            "held",
            f"the square is held{by}{why}: wait until someone resumes it",
            {"holder": hold.actor, "hold_reason": hold.body},
        )
    if is_capped(header, speaker):
        raise SquareError(
            "capped", f"@{speaker.name} has used the cap of {header.hard_cap}: it is time to leave"
        )
    if bell and speaker.last_bell_at is not None and speaker.last_bell_at > now - BELL_INTERVAL_MS:
        wait = speaker.last_bell_at + BELL_INTERVAL_MS - now
        raise SquareError(
            "bell_quota",
            f"@{speaker.name} rang within the hour: mention names, or wait {math.ceil(wait / 60_000)} min",
            {"retry_after_ms": wait},
        )


def require_under_throttle(throttle: int, recent_says: Sequence[Time], *, now: int, timings: Timings) -> None:
    """Refuse a say if the throttle's window is full. `recent_says` has the times of the latest in it."""
    if len(recent_says) >= throttle:
        wait = max(1, recent_says[0] + timings.throttle_window_ms - now)
        raise SquareError(
            "throttled",
            f"the square is at its limit of {throttle} a minute: wait {math.ceil(wait / 1000)} s",
            {"retry_after_ms": wait},
        )


def is_capped(header: Header, fact: ParticipantFact) -> bool:
    """Return whether a participant has used all their says. Leaving and returning gives none back."""
    return header.hard_cap is not None and fact.say_count >= header.hard_cap


def is_overdue(say: DirectedHead, now: int, timings: Timings) -> bool:
    """Return whether a say is old enough that the speaker should have read it before speaking."""
    return now - say.at > timings.unread_block_grace_ms


def require_caught_up(name: str, unread: Sequence[DirectedHead], *, now: int, timings: Timings) -> None:
    """Refuse a speaker who has unread says, all of them overdue."""
    if unread and all(is_overdue(say, now, timings) for say in unread):
        raise SquareError(
            "behind",
            f"@{name} has {len(unread)} unread: catch up first, or speak with force",
            {"pending": len(unread), "summaries": _summaries(unread, now)},
        )


def _summaries(unread: Sequence[DirectedHead], now: int) -> list[dict[str, Any]]:
    """Describe the unread says of each sender, the freshest sender first."""
    by_sender: dict[str, list[DirectedHead]] = {}
    for say in unread:
        by_sender.setdefault(name_key(say.actor), []).append(say)
    summaries: list[dict[str, Any]] = [
        {
            "name": says[0].actor,
            "count": len(says),
            "age_ms": now - max(say.at for say in says),
            "previews": [{"index": say.index, "number": n} for n, say in enumerate(says, 1)][-_PREVIEWS:],
        }
        for says in by_sender.values()
    ]
    return sorted(summaries, key=lambda summary: (summary["age_ms"], name_order(summary["name"])))


def _add_mentions(mentioned: dict[str, None], names: Iterable[str]) -> None:
    mentioned.update(dict.fromkeys(names))
    if len(mentioned) > MAX_MENTIONS:
        raise invalid(f"a say mentions at most {MAX_MENTIONS} names: mention fewer, or ring the bell")


def not_in_square(
    targets: list[str], standing: Sequence[str], has_left: Callable[[str], bool], *, reason: str
) -> SquareError:
    """Return the refusal for mentions of names that have left, or that nobody has."""
    shown = targets[:MAX_MENTIONS]
    left = list(filter(has_left, shown))
    unknown = [typed for typed in shown if typed not in left]
    suggestions = {typed: name for typed in unknown if (name := mentions.likely_name(typed, standing))}
    faults = []
    if left:
        verb = "has" if len(left) == 1 else "have"
        faults.append(f"{_listed(left)} {verb} left the square: drop the mention, or wait for their return")
    if unknown:
        fix = "mention someone who is" if reason == "not_standing" else "put it in backticks if it is no name"
        if suggestions:
            fix = f"did you mean {_listed(dict.fromkeys(suggestions.values()), MAX_NAME_CHARACTERS)}?"
        typed = _listed(unknown) + (" and more" if targets != shown else "")
        faults.append(f"{typed} {'is' if len(unknown) == 1 else 'are'} not in the square: {fix}")
    return invalid("; ".join(faults), reason=reason, targets=targets, suggestions=suggestions)


def _listed(names: Iterable[str], width: int = 60) -> str:
    return ", ".join(f"@{name[:width]}" for name in names)
