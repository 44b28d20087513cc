"""The errors that flowkit raises. Those about files and the guarded services are in `flowkit.workspace`.

A journal records an error by its module and its name, so these stay where they are.
"""

from collections.abc import Mapping
from typing import ClassVar

from flowkit.sites import caller_site

__all__ = [
    "AnswerSentBack",
    "Cancelled",
    "ConcurrentKeylessDispatch",
    "CrashLoop",
    "DeadlineExceeded",
    "DeclarationError",
    "Defect",
    "DeferredInterrupted",
    "ExternalJobLost",
    "ExternalJobTimedOut",
    "FlowCycleDetected",
    "FlowError",
    "HumanTaskFailed",
    "IdentityConflict",
    "InDoubt",
    "InfraInterruptRetriesExhausted",
    "Interrupted",
    "InvalidFilter",
    "InvalidValue",
    "IrreversibleRetryRequiresIdempotencyKey",
    "MaxRoundsExceeded",
    "MissingSecret",
    "NodeTimeout",
    "PlanError",
    "PollExhausted",
    "ProcessCrashed",
    "QuestionTimeout",
    "Refused",
    "RunNotFound",
    "RunPruned",
    "StepTimeout",
    "Stuck",
    "UncanonicalIdempotencyKey",
    "WaitTimeout",
]


class FlowError(Exception):
    """The base of flowkit's own errors. `code` is stable; the message is for people."""

    code: str = "flow_error"
    fault: ClassVar[str | Mapping[str, str]] = "bug"


class Defect(FlowError):
    """An error that the engine finds in a step or a run. It is never retried, and `.catch` never takes it."""

    code = "defect"


# Mistakes in declarations and plans


class DeclarationError(FlowError, TypeError):
    """An action, a flow or an engine is declared in a way that cannot work."""

    code = "invalid_declaration"

    def __init__(self, message: str) -> None:
        site = caller_site()
        super().__init__(f"{site}: {message}" if site else message)


class PlanError(Defect):
    """A mistake in how nodes are wired, found before they run. `site` is the file and line."""

    def __init__(self, code: str, message: str, site: object = None) -> None:
        super().__init__(f"{site}: {message}" if site else message)
        self.code = code
        self.site = str(site) if site else None


# Errors from looking up a run or acting on it


class RunNotFound(FlowError, LookupError):
    """The journal holds no run with this id."""

    code = "run_not_found"
    fault = "user"


class RunPruned(RunNotFound):
    """The run had ended, and was pruned. Its result is gone, and its id cannot be used again."""

    code = "run_pruned"


class Refused(FlowError):
    """A request does not apply to the run in its present state. Nothing was changed."""

    fault = "user"

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class InvalidFilter(Refused, ValueError):
    """A filter for runs is empty or malformed, or a change in bulk has none."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_filter", message)


class IdentityConflict(FlowError):
    """An id's run has another `flow`, `payload` or `context`, other `labels`, or wider `capabilities`."""

    code = "execution_identity_conflict"

    def __init__(self, id: str, field: str, expected: str, actual: str, status: str) -> None:
        ended = status in ("completed", "failed", "cancelled")
        advice = "choose a new id" if ended else "ask for the same to join it, or choose a new id"
        if field == "context":
            advice += ". If no result depends on that variable, propagate it as `Incidental(variable)`"
        super().__init__(
            f"run {id!r} is {status} with {field} {expected}, and was now asked for with {actual}: {advice}"
        )
        self.id, self.field, self.expected, self.actual, self.status = id, field, expected, actual, status


class AnswerSentBack(FlowError, ValueError):
    """The answer does not fit, and has used up an attempt. `token` is the next one, if any is left."""

    code = "answer_rejected"
    fault = "user"

    def __init__(self, reason: str, token: str | None) -> None:
        super().__init__(
            f"{reason}: " + (f"answer again with the token {token}" if token else "no attempt is left")
        )
        self.reason = reason
        self.token = token


class Cancelled(FlowError):
    """The run was cancelled."""

    code = "cancelled"
    fault = "user"


class Stuck(FlowError):
    """The run cannot go on until someone acts. It is not lost: the message says what to do."""

    code = "stuck"
    fault = "user"

    def __init__(self, id: str, status: str, reason: str, message: str) -> None:
        super().__init__(message)
        self.id, self.status, self.reason = id, status, reason


# Failures, which a plan can catch


class StepTimeout(FlowError, TimeoutError):
    """An attempt ran past its action's `timeout`. It is a failure, so a policy may retry it."""

    code = "step_timeout"
    fault = "dependency"


class ProcessCrashed(FlowError):
    """A step's own process ended before its action had returned. A negative `returncode` is a signal."""

    code = "process_crashed"
    fault = "infra"

    def __init__(self, message: str, returncode: int) -> None:
        super().__init__(message)
        self.returncode = returncode


class InDoubt(FlowError):
    """Raise this in an irreversible action that cannot tell whether it took effect.

    It is retried if it has a key and its policy says so. Otherwise it waits until someone settles it.
    """

    code = "in_doubt"
    fault = "infra"


class WaitTimeout(FlowError, TimeoutError):
    """No signal or message came in time."""

    code = "wait_timeout"
    fault = "dependency"


class NodeTimeout(StepTimeout, WaitTimeout):
    """A node did not settle within its `.timeout(...)`, whether it was working or waiting."""

    code = "node_timeout"


class HumanTaskFailed(FlowError):
    """A question got no usable answer. `code` is `timeout`, `rejected` or `request_invalid`."""

    fault = {"rejected": "user", "timeout": "factory", "request_invalid": "bug"}  # noqa: RUF012

    def __init__(self, code: str, task: str, attempts: int, rejections: list[str], message: str) -> None:
        super().__init__(message)
        self.code, self.task, self.attempts, self.rejections = code, task, attempts, rejections


class QuestionTimeout(HumanTaskFailed, TimeoutError):
    """A question's time ran out."""


class PollExhausted(FlowError):
    """A poll's last check was not satisfied."""

    code = "poll_exhausted"
    fault = "dependency"

    def __init__(self, poll: str, attempts: int) -> None:
        super().__init__(f"{poll} was still not satisfied after {attempts} checks")
        self.poll = poll
        self.attempts = attempts


class _JobError(FlowError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class ExternalJobLost(_JobError):
    """The job was lost, and no restart is left."""

    code = "external_job_lost"
    fault = "infra"


class ExternalJobTimedOut(_JobError):
    """The job had not ended by its deadline."""

    code = "external_job_timed_out"
    fault = "dependency"


class MissingSecret(FlowError, LookupError):
    """The worker's environment does not hold a secret."""

    code = "missing_secret"
    fault = "user"


class FlowCycleDetected(FlowError):
    """A run would wait for itself."""

    code = "flow_cycle_detected"

    def __init__(self, path: list[str]) -> None:
        super().__init__(f"these runs would wait for each other: {' -> '.join(path)}")
        self.path = path


# Defects, which a plan cannot catch


class InvalidValue(Defect):
    """A value would not come back from the journal equal and of its declared type, or is too large."""

    code = "invalid_value"


class DeadlineExceeded(Defect):
    """A run passed its flow's `deadline`."""

    code = "deadline_exceeded"
    fault = "policy"


class MaxRoundsExceeded(Defect):
    """A run handed off more often than its first flow's `max_rounds` allows."""

    code = "max_rounds_exceeded"


class ConcurrentKeylessDispatch(Defect):
    """Two tasks or threads of one action made equal calls, which a replay could not tell apart."""

    code = "concurrent_keyless_dispatch"


class IrreversibleRetryRequiresIdempotencyKey(Defect):
    """An irreversible step failed, and repeating it without a key might repeat its effect."""

    code = "irreversible_retry_requires_idempotency_key"


class DeferredInterrupted(Defect):
    """Whoever was to complete a deferred has said that they never will."""

    code = "deferred_interrupted"


class CrashLoop(Defect):
    """Each worker that took a run died or stalled before any of its steps had settled."""

    code = "crash_loop"
    fault = "infra"


class UncanonicalIdempotencyKey(Defect):
    """An idempotency key is neither text nor an object of plain JSON data."""

    code = "uncanonical_idempotency_key"


class Interrupted(Defect):
    """Something read a node that had lost a race."""

    code = "interrupted"


class InfraInterruptRetriesExhausted(Defect):
    """An action was interrupted more often than its interrupt policy allows."""

    code = "infra_interrupt_retries_exhausted"
    fault = "infra"

    def __init__(self, action: str, attempts: int) -> None:
        super().__init__(f"{action} was interrupted on each of its {attempts} tries")
        self.action = action
        self.attempts = attempts
