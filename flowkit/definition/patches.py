"""Changing an action's code while runs are midway through it."""

from flowkit.definition.nodes import Done, Node, runtime_in_use
from flowkit.errors import PlanError
from flowkit.sites import caller_site
from journal.common.names import name_fault


def patched(name: str) -> Node[bool]:
    """In plain code: false for a run that had got past this point before the patch, and true for the rest.

    The answer is recorded, and stays the same for the rest of that action. Once no such run is left, the
    test and the old arm can go.
    """
    if fault := name_fault(name, "a patch's name"):
        raise PlanError("invalid_key", fault, caller_site())
    if (runtime := runtime_in_use.get()) is None:
        message = "patched is for an action's code: a changed flow is adopted, or given a new name"
        raise PlanError("outside_step", message, caller_site())
    is_patched = getattr(runtime, "is_patched", None)  # A test's runtime has no history.
    return Done(is_patched is None or is_patched(name))
