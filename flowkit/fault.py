"""Whose fault a failure is, and what a supervisor should do about it."""

from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias, cast, final, get_args

from msgspec import Struct

from flowkit.errors import FlowError

__all__ = ["Declined", "Fault", "FaultKind", "FaultState", "FaultTable", "Response"]

FaultKind: TypeAlias = Literal["user", "wait", "infra", "dependency", "bug", "factory", "policy", "expected"]
"""`wait` is a quota or a busy peer, `factory` work that did not converge, `policy` a cap that stopped it,
and `expected` an error that `raises=` declares, and that has no more telling kind."""

FaultTable: TypeAlias = Mapping[type[BaseException], FaultKind | Mapping[str, FaultKind]]
"""Kinds for error classes that cannot be given a `fault` attribute: one each, or one for each `code`."""

Response: TypeAlias = Literal["backup", "retry", "park", "replan", "very_hard", "help", "close", "stop"]
"""A supervisor's next move."""

DECLARED = "__flowkit_declared__"
"""The key, in an exception's `__dict__`, of whether `raises=` has declared it."""

MAX_CAUSES = 15
_MAX_ATTEMPTS = 3
_MAX_REPLANS = 2


@final
class Declined(FlowError):
    """Raise this when a person has turned the request down, so that nobody is asked for help."""

    code = "declined"
    fault = "user"


class FaultState(Struct, frozen=True):
    """What a supervisor has tried so far, and what it has left. A seat is a backup provider."""

    attempt: int = 1
    seats_left: int = 0
    parks_left: int = 0
    replans: int = 0
    very_hard: bool = False


class Fault(Struct, frozen=True):
    """A failure as data. `tag` is the error's class name, then `/` and its `code` if it has one."""

    kind: FaultKind
    tag: str

    @classmethod
    def of(cls, error: BaseException, table: FaultTable | None = None) -> "Fault":
        """Classify an error by the innermost of its causes that has a kind.

        A wrapper tells where a failure surfaced; its cause tells why. The kind comes from `table`,
        or else from the error's `fault` attribute, and either may map each `code` to a kind.
        A declared error is never a `bug`: it is `expected` instead.
        """
        fault = cls._as_stated(error, table)
        if fault.kind == "bug" and vars(error).get(DECLARED):
            return cls("expected", _tag_of(error))
        return fault

    @classmethod
    def _as_stated(cls, error: BaseException, table: FaultTable | None) -> "Fault":
        for cause in reversed(list(_causes_of(error))):
            listed = (table[base] for base in type(cause).__mro__ if table and base in table)
            stated = next(listed, getattr(cause, "fault", None))
            kind = stated.get(str(_code_of(cause)), "bug") if isinstance(stated, Mapping) else stated
            if kind in get_args(FaultKind):
                return cls(cast(FaultKind, kind), _tag_of(cause))
        return cls("bug", "unregistered")

    def respond(self, state: FaultState) -> Response:
        """Return what a supervisor should try next, given what it has tried already."""
        match self.kind:
            case "wait" | "dependency" if state.seats_left > 0:
                return "backup"
            case "wait" if state.parks_left > 0:
                return "park"
            case "dependency" | "infra" if state.attempt < _MAX_ATTEMPTS:
                return "retry"
            case "infra":
                return "park"
            case "factory" if state.replans < _MAX_REPLANS:
                return "replan"
            case "factory":
                return "help" if state.very_hard else "very_hard"
            case "user" | "expected":
                return "close" if self.tag == f"{Declined.__name__}/{Declined.code}" else "help"
            case _:
                return "stop"


def _code_of(error: BaseException) -> str | int | None:
    code = getattr(error, "code", None)
    return code if isinstance(code, str | int) else None


def _tag_of(error: BaseException) -> str:
    name, code = type(error).__name__, _code_of(error)
    return name if code is None else f"{name}/{code}"


def _causes_of(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen and len(seen) <= MAX_CAUSES:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__
