"""The pieces that text output is made of.

A body is always indented, and a name or a path always on one line, so nothing that someone wrote can
pass for a line of the command's own.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from journal import Transaction
from journal.common.terminal import counted, one_line
from projections import square as facts
from projections.square.model import Time
from square.application import Application
from square.cli.call import Call
from square.limits import PREVIEW_CHARACTERS
from square.reading.opening import display_location
from square.results import Acted, Activity, Delivery, Expressed, ParticipantStatus
from square.square import Square

BODY_PREVIEW = PREVIEW_CHARACTERS
SHORT_PREVIEW = 120
LINE_WIDTH = 160

_AGE_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000))
_OLDEST_AGE_MS = 31 * 86_400_000
_HERE_MS = 30 * 60_000
_AVAILABILITIES = {
    "working": "",
    "idle": "",
    "away": ". This waits for the next session under that name.",
    "dead": ". Its host was killed, and this waits for the next session under that name.",
    "paused": ". Agents have woken it too often in a row, and this is kept. A person can go on with:",
}
_VERBS = {
    "join": "joined",
    "done": "left",
    "hold": "held the square",
    "resume": "resumed the square",
    "listen": "listens to",
    "ignore": "ignores",
    "read": "read",
}


def header(square: Square, tx: Transaction) -> list[str]:
    """Return the opening of an answer: where, how many, and whether it is held."""
    parts = [path(square.journal.location), f"{facts.headcount(tx).standing} in the square"]
    return [dotted(*parts, "held" if facts.hold(tx) else None), ""]


def under_header(square: Square, *lines: str) -> list[str]:
    """Return a short answer: the header, and these lines."""
    with square.journal.read() as tx:
        return [*header(square, tx), *lines]


def confirm(call: Call, app: Application, acted: Acted, what: str, *more: str) -> None:
    """Print that the caller did something, or that it was so already."""
    who = name(acted.activity.actor) if acted.activity else f"{name(app.name)} already"
    call.answer(acted, lambda: under_header(app.square, f"✓ {who} {what}", *more))


def path(location: str) -> str:
    """Return a location in one line."""
    return one_line(display_location(location), LINE_WIDTH)


def dotted(*parts: str | None) -> str:
    """Join the parts of a line with dots, and leave out the empty ones."""
    return " · ".join(filter(None, parts))


def name(who: str | None) -> str:
    """Return a name with its `@`."""
    return "someone" if who is None else f"@{one_line(who, 257)}"


def names(everyone: Iterable[str], most: int = 10) -> str:
    """Return the first `most` names, and a count of the rest."""
    everyone = list(everyone)
    rest = len(everyone) - most
    return " ".join(map(name, everyone[:most])) + (f" and {rest} more" if rest > 0 else "")


def timestamp(at: Time) -> str:
    """Return a local time with its offset, in a form that `--since` takes back."""
    try:
        local = datetime.fromtimestamp(at // 1000).astimezone().replace(microsecond=int(at % 1000) * 1000)
    except (OverflowError, OSError, ValueError):
        return f"{at} ms"
    precision = "milliseconds" if local.microsecond else "seconds" if local.second else "minutes"
    clock = local.replace(tzinfo=None).isoformat(" ", precision)
    return f"{clock} {local.isoformat(' ', precision).removeprefix(clock)}"


def age(at: Time, now: int) -> str:
    """Return how long ago something was, or its date after thirty days."""
    if now - at >= _OLDEST_AGE_MS:
        return timestamp(at)
    for unit, ms in _AGE_UNITS:
        if now - at >= ms:
            return f"{int((now - at) // ms)}{unit} ago"
    return "just now"


def indented(text: str, width: int | None = None) -> Iterator[str]:
    """Yield someone's text, cut to a width if one is given."""
    if width is not None and len(text) > width:
        text = f"{text[:width]}… [+{len(text) - width}]"
    for line in text.replace("\r\n", "\n").split("\n") if text else ():
        yield f"  {line}" if line else ""


def activity(one: Activity, now: int, width: int | None = None) -> Iterator[str]:
    """Yield an activity: a line that says who, which and when, and then its body."""
    if one.kind == "say":
        reply = one.reply and f"reply to {one.reply}"
        to = f"to {names(one.mentions)}" if one.mentions and one.perception == "presence" else None
        yield dotted(f"● {name(one.actor)} #{one.number}", one.id, age(one.at, now), one.reach, reply, to)
    else:
        target = "" if one.target is None else f" {name(one.target)}"
        yield dotted(f"○ {name(one.actor)} {_VERBS[one.kind]}{target}", one.id, age(one.at, now))
    yield from indented(one.body or "", width)


def wakes(delivery: Delivery, command: Callable[..., str]) -> Iterator[str]:
    """Yield how waking went, if anything was tried, and the command that says why it did not work."""
    if delivery.accepted:
        yield f"✓ woke {counted(delivery.accepted, 'session')}"
    if missed := delivery.failed + delivery.unknown + delivery.not_capable:
        yield f"✕ stored, but not shown yet: {counted(missed, 'session')} could not be woken. To see why:"
        yield command("harness", "doctor", "delivery")


def audience(said: Expressed, command: Callable[..., str]) -> Iterator[str]:
    """Yield what the agents that a say was for are doing, and so when they will read it."""
    for doing, meaning in _AVAILABILITIES.items():
        if agents := [who for who, one in (said.availability or {}).items() if one == doing]:
            yield f"○ {names(agents)}: {doing}{meaning}"
            if doing == "paused":
                yield command("wake")


def is_here(one: ParticipantStatus, now: int) -> bool:
    """Return whether a participant has a live session, is catching, or was active within half an hour."""
    if one.availability is not None:
        return one.availability not in ("away", "dead")
    return one.presence == "watching" or (one.state == "active" and now - one.last_active_at <= _HERE_MS)


def participant(one: ParticipantStatus, now: int, *more: str | None) -> str:
    """Return a participant in one line."""
    glyph = "◎" if one.presence == "watching" else "●" if is_here(one, now) else "○"
    state = "catching" if one.presence == "watching" else one.availability or one.state
    says = counted(one.activity_count, "say")
    return dotted(f"{glyph} {name(one.name)}", state, says, age(one.last_active_at, now), *more)
