"""Looking at code that waits: where its tasks and its thread stand, and what they may be holding.

A `with` block, or a `try` that has a `finally`, may hold a lock, a transaction or a connection that other
runs need, and only leaving the block gives that back. Python has no call that lists a frame's blocks, so
they are counted in its exception table.
"""

import dis
import gc
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
)
from typing import Any

from flowkit.definition.callbacks import is_library_file

_ENDS_A_STATEMENT = ("POP_TOP", "STORE_", "DELETE_", "RERAISE", "RETURN_", "RAISE_")
_HOLD_NOTHING = {
    ("asyncio", "Timeout"),
    ("asyncio", "TaskGroup"),
    ("anyio", "CancelScope"),
    ("anyio", "TaskGroup"),
    ("contextlib", "suppress"),
}
_FRAME_AND_AWAITED = {
    CoroutineType: ("cr_frame", "cr_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
}


def frames_awaiting(awaitable: Any) -> Iterator[tuple[FrameType, object]]:
    """Yield the frames of a suspended coroutine and of all that it awaits, each with its owner."""
    while awaitable is not None:
        if names := _FRAME_AND_AWAITED.get(type(awaitable)):
            if frame := getattr(awaitable, names[0]):
                yield frame, awaitable
            awaitable = getattr(awaitable, names[1])
        elif type(awaitable).__module__ == "builtins":  # What `anext` or `__await__` puts around one.
            inner = (each for each in gc.get_referents(awaitable) if type(each) in _FRAME_AND_AWAITED)
            awaitable = next(inner, None)
        else:
            return


def may_task_hold_something(coroutine: object, home: str) -> bool:
    """Return whether a task waits in a block that may hold something. `home` is its author's package."""
    return any(
        (blocks := _authors_blocks(frame, home))
        and blocks > sum(map(_holds_nothing, gc.get_referents(owner)))
        for frame, owner in frames_awaiting(coroutine)
    )


def may_thread_hold_something(thread: int, home: str) -> bool:
    """The same for a thread, whose frames do not show what their blocks are."""
    frame = sys._current_frames().get(thread)  # noqa: SLF001
    while frame and not _authors_blocks(frame, home):
        frame = frame.f_back
    return frame is not None


def _authors_blocks(frame: FrameType, home: str) -> int:
    code = frame.f_code
    if is_library_file(code.co_filename, frame.f_globals.get("__name__", ""), home):
        return 0
    return _blocks_around(code, frame.f_lasti)


@lru_cache(maxsize=1024)
def _blocks_around(code: CodeType, offset: int) -> int:
    """Follow an exception outwards from an instruction, and count the `with` and `finally` handlers."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers: list[int] = []
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        if (offset := entry.target) in handlers:
            break
        handlers.append(offset)
    return sum(_is_clean_up(code, handler) for handler in handlers)


def _is_clean_up(code: CodeType, handler: int) -> bool:
    """An `except` clause drops the exception at once or matches it, before any statement of its own."""
    first, *rest = (each.opname for each in dis.get_instructions(code) if each.offset >= handler)
    if first != "PUSH_EXC_INFO" or rest[0] == "POP_TOP":
        return False
    before_a_statement = takewhile(lambda name: not name.startswith(_ENDS_A_STATEMENT), rest)
    return not any(name in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH") for name in before_a_statement)


def _holds_nothing(value: Any) -> bool:
    """A frame keeps the `__exit__` of each block that it is in."""
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is not FunctionType or function.__name__ not in ("__exit__", "__aexit__"):
        return False
    return (
        str(function.__module__).partition(".")[0],
        function.__qualname__.partition(".")[0],
    ) in _HOLD_NOTHING
