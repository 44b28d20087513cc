"""Tells whether the caller is about to throw a result away, as in the bare statement `await confirm(...)`."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

_PART_OF_AN_AWAIT = {
    *("LOAD_CONST", "SEND", "YIELD_VALUE", "RESUME", "JUMP_BACKWARD_NO_INTERRUPT"),
    *("CLEANUP_THROW", "END_SEND", "EXTENDED_ARG"),
}


def result_is_discarded(frame: FrameType) -> bool:
    return _next_instruction_pops(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _next_instruction_pops(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    current = [each for each in instructions if each.offset <= offset][-1]
    following = (each.opname for each in instructions if each.offset > offset)
    if current.opname == "GET_AWAITABLE":
        following = (name for name in following if name not in _PART_OF_AN_AWAIT)
    return next(following, "") == "POP_TOP"
