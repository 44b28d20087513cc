"""The labels that callers give their runs, and that children inherit."""

from collections.abc import Mapping

from flowkit.errors import IdentityConflict, Refused
from flowkit.values.masking import masked, refuse_secret
from journal import WriteTransaction
from journal.common.names import name_fault
from journal.common.terminal import one_line
from projections.flows import Run, families
from projections.flows.events import RunLabelled, stream_of

MAX_LABELS = 16
MAX_NAME_CHARACTERS = 64
MAX_VALUE_CHARACTERS = 256


def checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of some labels, or refuse them."""
    if not isinstance(labels, Mapping):
        raise _invalid(f"labels are a dict, as in {{'customer': 'acme'}}, not {one_line(repr(labels), 80)}")
    if len(labels) > MAX_LABELS:
        raise _invalid(f"there are {len(labels):,} labels, and the limit is {MAX_LABELS}: leave some out")
    for name, value in labels.items():
        if fault := name_fault(name, "a label's name", MAX_NAME_CHARACTERS) or name_fault(
            value, f"the value of the label {name!r}", MAX_VALUE_CHARACTERS
        ):
            raise _invalid(fault)
        if "=" in name or name != name.strip() or value != value.strip():
            raise _invalid(
                f"the label {name!r}: {value!r} has = in its name, or a space at one end: remove that"
            )
    return {str.__str__(name): str.__str__(value) for name, value in labels.items()}  # Also an enum's.


def checked_new_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Like `checked_labels`, for those that a caller wants stored."""
    labels = checked_labels(labels)
    for name, value in labels.items():
        if _is_reserved(name):
            raise _invalid(f"the label {name!r} is reserved for what starts a run by itself: rename it")
        for text in (f"{name}={value}", value):  # A short secret is found only as a whole text.
            refuse_secret(text, "a label")
    return labels


def inherited_from(parent: Run) -> dict[str, str]:
    """Return the labels that a run passes on. Those that say what started it are not true of a child."""
    return {name: value for name, value in parent.labels.items() if not _is_reserved(name)}


def add_labels(tx: WriteTransaction, run: Run, labels: Mapping[str, str]) -> None:
    """Give a run that is joined, and those that it has started, the labels that they lack.

    To drop a label would hide the run from a later search, or from an erasure.
    """
    for name, value in labels.items():
        if (had := run.labels.get(name, value)) != value:
            raise IdentityConflict(run.id, "labels", f"{name}={had}", f"{name}={value}", run.status.value)
    if labels.keys() - run.labels.keys():
        for member in list(families.started_by(tx, run)):
            if lacking := {name: value for name, value in labels.items() if name not in member.labels}:
                tx.append(stream_of(member.id), RunLabelled(lacking))


def _is_reserved(name: str) -> bool:
    return name == "schedule" or name.startswith("square.")


def _invalid(message: str) -> Refused:
    return Refused("invalid_label", masked(message))
