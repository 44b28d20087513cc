"""The two classes that a program extends to hear of its runs."""

from collections.abc import Awaitable, Mapping

from flowkit.engine.observing.reports import AttemptReport, RunReport


class Observer:
    """Hears of what its own engine has committed. Override the methods that you need.

    They may be `async`. They are called in order, in a thread of the observer's own, and see the run's
    propagated context variables. No run waits for them, and what they raise is only logged.
    """

    def run_started(self, run: RunReport) -> Awaitable[None] | None:
        """Hear that a new run was admitted."""

    def run_parked(self, run: RunReport) -> Awaitable[None] | None:
        """Hear that a run has left its worker, to wait or to go to another."""

    def run_stuck(self, run: RunReport) -> Awaitable[None] | None:
        """Hear that a run needs a repair: it is in doubt, its plan has changed, or a failure parked it."""

    def run_ended(self, run: RunReport) -> Awaitable[None] | None:
        """Hear that a run has completed, has failed or was cancelled."""

    def attempt_ended(self, attempt: AttemptReport) -> Awaitable[None] | None:
        """Hear that an attempt has completed, has failed for good, or has failed and will be retried."""


class Instrumentation(Observer):
    """An observer that also carries context into steps, as a tracer must.

    `save_context`, `restore_context` and `enter_attempt` run on the engine's loop or in its transactions, so
    they must not block or be `async`. What they raise is only logged.
    """

    def save_context(self, run: str, flow: str) -> Mapping[str, str]:
        """Return headers to store with a new run. It is called in the context of whatever starts the run."""
        return {}

    def restore_context(self, run: RunReport) -> None:
        """Set context variables for the steps of a run that this worker has taken up."""

    def enter_attempt(self, attempt: AttemptReport) -> None:
        """Set context variables for an action's code. The report of how that ended sees them too."""

    def attempt_interrupted(self, attempt: AttemptReport) -> Awaitable[None] | None:
        """Hear that code which was entered has stopped with no outcome committed, as when its run parks."""
