"""The rule for names that people choose: of runs, flows, signals, schedules and the like."""

from journal.common.terminal import one_line

MAX_NAME_CHARACTERS = 256


def name_fault(name: str, what: str, most: int = MAX_NAME_CHARACTERS, *, blank: bool = False) -> str | None:
    """Say what is wrong with a name, if anything is. `blank` says whether one may be all spaces."""
    is_short_text = isinstance(name, str) and len(name) <= most
    if is_short_text and name.isprintable() and (name if blank else name.strip()):
        return None
    return f"{what} is printable text of 1 to {most} characters, not {one_line(repr(name), 80)}"
