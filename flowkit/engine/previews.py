"""The start of a step's input, which is all of it that the journal keeps for people to read."""

from flowkit.values.masking import any_revealed, masked

PREVIEW_BYTES = 120


def preview_of(data: bytes) -> str:
    if any_revealed():
        shown = masked(data.decode(), keep=PREVIEW_BYTES, url_passwords=False)
    else:
        shown = data[:PREVIEW_BYTES].decode(errors="ignore")
    return shown if len(data) <= PREVIEW_BYTES else f"{shown[:PREVIEW_BYTES]}…"


def describe_inputs(label: str, recorded: str, given: str) -> str:
    """Say that a step's input has changed, and what can be done about it."""
    now = "one that differs further on" if given == recorded else given
    return (
        f"{label} was started with the input {recorded}, and is now given {now}: "
        "bring back whatever made the first, or adopt the run, "
        "which runs that step again unless you `keep` it"
    )
