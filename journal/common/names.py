"""The rule for names that people choose: of runs, flows, signals, schedules and the like."""

from journal.common.terminal import one_line

MAX_NAME_CHARACTERS = 256


def name_fault(name: str, what: str, most: int = MAX_NAME_CHARACTERS, *, blank: bool = False) -> str | None:
    """Say why something is no name, if it is not. `blank` says whether one may be all spaces."""
    if (
        isinstance(name, str)
        and (name if blank else name.strip())
        and name.isprintable()
        and len(name) <= most
    ):
        return None
    return f"{what} is printable text of 1 to {most} characters, not {one_line(repr(name), 80)}"
