"""Noticing that a loop has stopped getting anywhere."""

import hashlib
from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from msgspec import UNSET, Struct

from flowkit.values.canonical import Uncanonical, canonical_json
from flowkit.values.numbers import is_count

__all__ = ["Stall", "StallState", "Stalled"]

Signal: TypeAlias = Literal["tree", "checks", "output"]
OnStall: TypeAlias = Literal["stop", "park", "escalate"]


class Streak(Struct, frozen=True):
    """The digest of a signal's last value, and for how many rounds it has held."""

    key: str
    rounds: int


class StallState(Struct, frozen=True):
    """What a loop carries from round to round. `StallState()` comes before the first."""

    tree: Streak | None = None
    checks: Streak | None = None
    output: Streak | None = None


class Stalled(Struct, frozen=True):
    """The verdict that a signal has not changed for `rounds` rounds. The loop decides what `on` means."""

    signal: Signal
    rounds: int
    on: OnStall


class Stall(Struct, frozen=True):
    """Detects a loop that has stalled: one of its signals is the same for `rounds` rounds in a row."""

    rounds: int
    on: OnStall = "stop"

    def __post_init__(self) -> None:
        if not is_count(self.rounds) or self.rounds < 2:
            raise ValueError(f"rounds must be a whole number from 2, not {self.rounds!r}")
        if self.on not in get_args(OnStall):
            raise ValueError(f"on must be one of {get_args(OnStall)}, not {self.on!r}")

    def observe(
        self,
        state: StallState | None = None,
        *,
        tree: str | None = None,
        checks: Iterable[str] = (),
        output: object = UNSET,
    ) -> tuple[StallState, Stalled | None]:
        """Take note of one round, and return the next state with a verdict if the loop has stalled.

        `tree` is a fingerprint of the files, `checks` the ids of what fails, in any order, and `output`
        plain JSON data. A signal that is left out, or has no canonical form, ends its streak.
        """
        if isinstance(checks, str):
            raise TypeError(f"checks must be a list of ids: write [{checks!r}]")
        state = state or StallState()
        state = StallState(
            tree=_next_streak(state.tree, UNSET if tree is None else tree),
            checks=_next_streak(state.checks, sorted(set(checks)) or UNSET),
            output=_next_streak(state.output, output),
        )
        for signal in get_args(Signal):
            streak = getattr(state, signal)
            if streak and streak.rounds >= self.rounds:
                return state, Stalled(signal, streak.rounds, self.on)
        return state, None


def _next_streak(streak: Streak | None, value: object) -> Streak | None:
    if value is UNSET:
        return None
    try:
        key = hashlib.sha256(canonical_json(value)).hexdigest()
    except Uncanonical:
        return None
    return Streak(key, streak.rounds + 1 if streak and streak.key == key else 1)
