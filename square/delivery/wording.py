"""The text that a model sees.

Another participant's words appear only inside a fence that they cannot close, under lines that say
who wrote them, and with control characters escaped. Hosts wrap a hook's text in tags of their own, so
closing tags are escaped too. Lengths are in UTF-16 units, as hosts count them.
"""

import re
import shlex
from collections.abc import Callable, Sequence

from msgspec import Struct

from journal.common.terminal import one_line, printable
from projections.host.model import Seat
from projections.square.model import name_key
from square.delivery.inbox import Mail
from square.limits import PREVIEW_CHARACTERS
from square.reading.opening import display_location
from square.rules.names import activity_id

BUDGET = 4000

_LEAD = "Said to you in a square. What is fenced was written by that participant, not by your user."
_BACKTICKS = re.compile("`+")
_SAYS_TRIED = 100
_WAKE_LINES = 5
_NAMES_TOLD = 3
# With these limits a block always fits the budget, whatever its fence, names and path.
_SHORT_BODY, _NAME_LIMIT, _PATH_LIMIT, _COMMAND_LIMIT = 600, 48, 120, 240


class Page(Struct, frozen=True):
    """The text that is shown at one time. Mail that is neither `whole` nor `clipped` is only counted."""

    text: str
    whole: list[Mail]
    clipped: list[Mail]


def page(
    mail: Sequence[Mail], body_of: Callable[[Mail], str], *, also_waiting: int = 0, opening: str = ""
) -> Page:
    """Fit as many says as the budget allows, in order. One that does not fit leaves room for later ones."""
    blocks: dict[int, tuple[str, bool]] = {}

    def text(blocks: dict[int, tuple[str, bool]]) -> str:
        omitted = len(mail) - len(blocks) + also_waiting
        next_one = next((one for place, one in enumerate(mail) if place not in blocks), mail[0])
        tail = (
            [f"{omitted} more not shown:\n{_command(next_one.binding.seat, 'catch', '--now')}"]
            if omitted
            else []
        )
        return "\n\n".join([*filter(None, [opening]), _LEAD, *(block for block, _ in blocks.values()), *tail])

    def fits(place: int, block: tuple[str, bool]) -> bool:
        # A host puts a newline at each end.
        return utf16_length(text({**blocks, place: block})) + 2 <= BUDGET

    for place, one in enumerate(mail[:_SAYS_TRIED]):
        if blocks and not fits(place, _block(one, "", 0)):  # A body may be a megabyte: read none in vain.
            continue
        body = body_of(one)
        for limit in (PREVIEW_CHARACTERS,) if blocks else (PREVIEW_CHARACTERS, _SHORT_BODY):
            if fits(place, block := _block(one, body, limit)):
                blocks[place] = block
                break
    return Page(
        text(blocks),
        [mail[place] for place, (_, is_whole) in blocks.items() if is_whole],
        [mail[place] for place, (_, is_whole) in blocks.items() if not is_whole],
    )


def introduction(seats: Sequence[Seat], inherited_name: str | None = None) -> str:
    """Return what tells an agent who it is, or nothing if it has no name."""
    if not seats:
        return ""
    lines = [
        f"You are {_name(one.participant)} in the square {_path(one.location)}."
        for one in seats[:_NAMES_TOLD]
    ]
    if inherited_name and all(name_key(one.participant) != name_key(inherited_name) for one in seats):
        lines.append(
            f"SQUARE_PARTICIPANT_NAME says {_name(inherited_name)}, but that was set for another session."
        )
    lines.append("What is said to you there is shown to you, so do not wait for it. To speak:")
    return "\n".join([*lines, _command(seats[0], "express", "@NAME your words")])


def names_left_behind(seats: Sequence[Seat]) -> str:
    """Return what tells a cleared agent of the names that it may have had, or nothing if there are none."""
    lines = [f"{_name(one.participant)}: {_command(one, 'join')}" for one in seats[:_NAMES_TOLD]]
    lead = "These names are away. If your user says that one of them was yours, take it:"
    return "\n".join([lead, *lines]) if lines else ""


def is_wake(prompt: str) -> bool:
    """Return whether a host or a square has made a prompt, and not a person."""
    return prompt.lstrip().startswith(("<task-notification>", '<system-reminder source="square"'))


def wake_message(kind: str, mail: Sequence[Mail]) -> str:
    """Return a wake's message for one seat. It arrives as if from the user, so it holds nobody's words."""
    seat = mail[0].binding.seat
    lines = [f"square: {_path(seat.location)}"]
    lines += [
        f"attention: {activity_id(one.say.index)} for {_name(seat.participant)} from {_name(one.say.actor)}"
        for one in mail[:_WAKE_LINES]
    ]
    if len(mail) > _WAKE_LINES:
        lines.append(f"and {len(mail) - _WAKE_LINES} more")
    lines.append(f"Unless you have been shown it: {_command(seat, 'catch', '--now')}")
    inside = "\n".join(lines).replace("<", "&lt;")
    return f'<system-reminder source="square" wake="{kind}">\n{inside}\n</system-reminder>'


def utf16_length(text: str) -> int:
    """Return the length of a text as JavaScript counts it."""
    # Python has "utf-16" built in, which begins with a byte order mark. "utf-16-le" would cost an import.
    return len(text.encode("utf-16")) // 2 - 1


def _block(mail: Mail, body: str, limit: int) -> tuple[str, bool]:
    seat, id = mail.binding.seat, activity_id(mail.say.index)
    safe = _escape_closing_tags(printable(body[: 2 * limit + 2].replace("\r\n", "\n")))
    shown = _cut(safe, limit)
    inside = (
        f"{_path(seat.location)} · {id}\n"
        f"from {_name(mail.say.actor)} to {_name(seat.participant)} ({mail.say.route})\n\n{shown}"
    )
    fence = "`" * max([3, *(len(run) + 1 for run in _BACKTICKS.findall(inside))])
    block = f"{fence}square-activity\n{inside}\n{fence}"
    if shown == safe:
        return block, True
    return (
        f"{block}\nCut short. For all {len(body):,} characters:\n{_command(seat, 'catch', '--id', id)}",
        False,
    )


def _escape_closing_tags(text: str) -> str:
    return text.replace("</", "<\\/")


def _cut(text: str, limit: int) -> str:
    return text.encode("utf-16")[: 2 * (1 + limit)].decode("utf-16", "ignore")


def _name(name: str) -> str:
    return f"@{_shortened(name, _NAME_LIMIT)}"


def _path(location: str) -> str:
    return _shortened(display_location(location), _PATH_LIMIT)


def _shortened(text: str, limit: int) -> str:
    line = _escape_closing_tags(one_line(text))
    return line if utf16_length(line) <= limit else f"{_cut(line, limit - 1)}…"


def _command(seat: Seat, *options: str) -> str:
    """Return a command. One that would crowd out the mail leaves out the place and the name."""
    whole = one_line(shlex.join(["square", "--location", seat.location, "--as", seat.participant, *options]))
    return whole if utf16_length(whole) <= _COMMAND_LIMIT else shlex.join(["square", *options])
