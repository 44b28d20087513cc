"""Telling a caller how far long work has come."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeAlias, TypeVar

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called now and then with the name of a stage, the position that it has reached, and its last."""

_REPORT_EVERY = 1000


class _HasPosition(Protocol):
    @property
    def position(self) -> int: ...


P = TypeVar("P", bound=_HasPosition)


def silently(stage: str, done: int, total: int) -> None:
    """Report progress to nobody."""


def tracked(events: Iterable[P], stage: str, last: int, progress: Progress) -> Iterator[P]:
    """Yield the events, and report on the way."""
    for count, event in enumerate(events):
        if count % _REPORT_EVERY == 0:
            progress(stage, min(event.position, last), last)
        yield event
    progress(stage, last, last)
