"""What the workspace and the guarded services raise."""

from collections.abc import Sequence
from typing import ClassVar

from flowkit.errors import Defect, FlowError
from journal.common.terminal import one_line, printable

_PATHS_SHOWN = 10
_STDERR_KEPT = 4000


class BoundaryDefect(Defect):
    """A step's files did not end up as its hard boundary declares."""

    template: ClassVar[str]

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = [one_line(path) for path in paths]
        more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
        super().__init__(self.template.format(", ".join(self.paths[:_PATHS_SHOWN]) + more))


class UndeclaredWrite(BoundaryDefect):
    """Files changed while a step ran that neither it nor a step beside it had declared."""

    code = "undeclared_write"
    template = (
        "{} changed while the step ran, and no running step declares that: add it to Files(writes=) "
        "(a folder as a Tree) or Files(removes=), or to the workspace's ignore= if no step changes it"
    )


class MissingDeclaredOutput(BoundaryDefect):
    """A step succeeded without leaving an output that it declares."""

    code = "missing_declared_output"
    template = "the step did not leave {}: write it, or take it out of Files(writes=)"


class SurvivingDeclaredRemoval(BoundaryDefect):
    """A step succeeded and left a path that it declares removed."""

    code = "surviving_declared_removal"
    template = "the step left {} in place: remove it, or take it out of Files(removes=)"


class CacheCorruptionDetected(Defect):
    """Stored bytes did not match their digest. They have been evicted, so the next try runs the step."""

    code = "cache_corruption_detected"
    fault = "infra"

    def __init__(self, digest: str) -> None:
        super().__init__(f"the stored copy {digest} was damaged and has been evicted: retry to rebuild it")
        self.digest = digest


class RestoreFailed(Defect):
    """Recorded files cannot be put back: their bytes are gone, or something unrecorded is in the way."""

    code = "restore_failed"
    fault = "infra"


class SnapshotBoundaryRequired(Defect):
    """A step needs a workspace, and the engine has none."""

    code = "snapshot_boundary_required"

    def __init__(self, action: str) -> None:
        super().__init__(
            f"{action} is compensable or declares files, so it needs a folder: pass Engine(workspace=)"
        )
        self.action = action


class CapabilityDenied(FlowError):
    """A guarded service refused a request, and did nothing.

    `capability` is the pattern that grants the request, and `by` the declaration that refused it:
    `capabilities`, `effects` or `files`. It is `journal` for a journal's files, which nothing grants.
    """

    code = "capability_denied"
    fault = "policy"

    def __init__(
        self, operation: str, resource: str, by: str = "capabilities", fix: str | None = None
    ) -> None:
        self.capability = one_line(f"{operation}:{resource}")
        self.by = by
        fix = (
            fix or "add it, or a pattern that matches it, to each capabilities= from the engine to the action"
        )
        verdict = "is refused" if by == "journal" else f"is outside this step's {by}"
        super().__init__(f"{self.capability} {verdict}: {fix}")


class CommandFailed(FlowError):
    """A program ended with a status other than zero. `stderr` is the end of what it wrote there."""

    code = "command_failed"
    fault = "dependency"

    def __init__(self, program: str, exit_code: int, stderr: bytes) -> None:
        self.program = one_line(program)
        self.exit_code = exit_code
        self.stderr = printable(stderr[-_STDERR_KEPT:].decode(errors="replace")).strip()
        super().__init__(f"{self.program} exited with status {exit_code}\n{self.stderr}".strip())


class CommandTimedOut(FlowError):
    """A program outlasted its timeout, and was killed with its process group."""

    code = "command_timed_out"
    fault = "dependency"

    def __init__(self, program: str, seconds: float) -> None:
        self.program = one_line(program)
        super().__init__(f"{self.program} was killed after {seconds:g} s")


class ResponseTooLarge(FlowError):
    """The body of an HTTP response was larger than the request allowed."""

    code = "response_too_large"
    fault = "dependency"

    def __init__(self, origin: str, limit: int) -> None:
        super().__init__(
            f"the response from {one_line(origin)} is larger than the limit of {limit:,} bytes: "
            "pass a larger max_bytes=, or ask for it in parts with a Range header"
        )


class RedirectRefused(FlowError):
    """A redirect would have sent a body that may hold a secret to another origin."""

    code = "redirect_refused"
    fault = "policy"

    def __init__(self, origin: str, reason: str) -> None:
        super().__init__(
            f"the request's body was not redirected to {one_line(origin)}, because {reason}: "
            "if you trust that site, pass follow_redirects=False and send the request there yourself"
        )


class CacheConflict(Defect):
    """Two steps got different results under one cache key."""

    code = "cache_conflict"

    def __init__(self, action: str) -> None:
        super().__init__(
            f"{action} gave two different results for one key: "
            "add what differs to its key, or declare CachePolicy(nondeterministic=True)"
        )


class WorkspaceFailed(Defect):
    """A compensable step's files could not be recorded, restored or compared."""

    code = "workspace_failed"
    fault = "infra"
