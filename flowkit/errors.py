"""The two roots of everything that flowkit raises."""

from typing import ClassVar


class FlowError(Exception):
    """The base of flowkit's own errors. `code` is stable; the message is for people."""

    code: str = "flow_error"
    fault: ClassVar[str] = "bug"


class Defect(FlowError):
    """The engine's own verdict on a step or a run. It is never retried, and `.catch` never takes it."""

    code = "defect"
