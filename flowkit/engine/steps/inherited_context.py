"""What a step inherits from the code that awaits it: all of its context variables but flowkit's own."""

from contextvars import Context, copy_context

from flowkit.definition.nodes import runtime_in_use
from flowkit.definition.references import refuses_tests
from flowkit.definition.runtime import step_in_progress
from flowkit.definition.scope import current_scope
from flowkit.engine.steps.callers import current_position
from flowkit.engine.steps.loop_hooks import watched_code


def context_to_inherit() -> Context:
    """Return a copy of the current context, as it would be outside any step."""
    context = copy_context()
    context.run(_leave_step)
    return context


def _leave_step() -> None:
    for variable in (step_in_progress, runtime_in_use, watched_code, current_scope, current_position):
        if variable.get() is not None:
            variable.set(None)
    if not refuses_tests.get():
        refuses_tests.set(True)
