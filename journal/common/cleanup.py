"""`contextlib.contextmanager` for a generator that only cleans up, around code that may raise anything.

The standard one assigns `__traceback__` to an error that passes through it. A frozen dataclass refuses that,
and its caller gets `FrozenInstanceError` in place of the error that it meant to catch.
"""

from collections.abc import Callable, Iterator
from contextlib import ContextDecorator
from functools import partial, wraps
from typing import Generic, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Cleanup(ContextDecorator, Generic[T]):
    """Resumes its generator when the block ends, and never shows it the block's error."""

    def __init__(self, generate: Callable[[], Iterator[T]]) -> None:
        self._generate = generate
        self._generator = generate()

    def __enter__(self) -> T:
        return next(self._generator)

    def __exit__(self, *exception: object) -> None:
        next(self._generator, None)

    def _recreate_cm(self) -> Self:
        """As a decorator, it needs a new generator for each call."""
        return type(self)(self._generate)


def cleanup_manager(function: Callable[P, Iterator[T]]) -> Callable[P, Cleanup[T]]:
    """Make a context manager of a generator that yields once."""

    @wraps(function)
    def manager(*arguments: P.args, **named: P.kwargs) -> Cleanup[T]:
        return Cleanup(partial(function, *arguments, **named))

    return manager
