"""Whose code a name stands for. A run records that, so that no namesake goes on with it.

A function is still itself after an edit of its body, and after its file has moved. It is another if it
lies in another module, or has captured other values. A declaration with a `name=` has no origin: its
author has said what it is.
"""

import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from flowkit.definition import sources
from flowkit.definition.captures import STEP_MARK, Captures, plain_function
from flowkit.definition.identity import digest
from projections.flows.events import Origin

SCRIPT = "__main__"

StepNames: TypeAlias = Callable[[], Iterable[str]]


class Statement(NamedTuple):
    """The top-level statement during which something was declared."""

    module: str
    code: CodeType
    text: str

    def is_run_again_by(self, later: "Statement") -> bool:
        """Whether a later one is this one again, as when a notebook's cell or a module is run anew."""
        return (later.module, later.text) == (self.module, self.text) and later.code is not self.code


def running_statement() -> Statement:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return Statement(frame.f_globals.get("__name__", ""), frame.f_code, text)


def origin_of(name: str, code: Callable[..., Any], captures: Captures) -> Origin:
    function = plain_function(code)
    module = (getattr(function, "__module__", None) or "").replace("__mp_main__", SCRIPT)
    file = getattr(function, "__globals__", {}).get("__file__") or ""
    is_script = module == SCRIPT and isinstance(function, FunctionType)
    return Origin(
        name,
        module,
        getattr(function, "__qualname__", name),
        file.encode(errors="replace").decode(),
        digest(os.uname().nodename, size=4),
        digest(*linecache.getlines(file), size=4),
        digest_of_code([function]) if is_script else "",
        tuple(sorted(captures.digests.items())),
    )


def digest_of_code(functions: Iterable[FunctionType]) -> str:
    """Return a digest of what some functions say, whatever their comments, their layout and their order."""
    meanings = ((sources.meaning_of(function), function.__code__) for function in functions)
    return digest(*sorted(digest(each.material if each else _compiled(code)) for each, code in meanings))


def _compiled(code: CodeType) -> object:
    constants = [
        _compiled(each)
        if isinstance(each, CodeType)
        else sorted(map(repr, each))
        if isinstance(each, frozenset)
        else ascii(each)
        for each in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def is_same_code(
    recorded: Origin | None, ours: Origin | None, *, is_root: bool = False, steps: StepNames = tuple
) -> bool:
    """Return whether what a run recorded is the declaration that we have.

    If it had captured an action that is among the run's `steps`, the replay will judge another in its place.
    """
    if recorded is None or ours is None or recorded == ours:
        return True
    if recorded.function != ours.function:
        return False
    if changed := _changed_captures(recorded, ours):
        judged = {digest(name, size=4) for name in steps()}
        if any(not path.startswith(STEP_MARK) or before not in judged for path, before in changed.items()):
            return False
    if SCRIPT not in (recorded.module, ours.module) or not (recorded.file and ours.file):
        return recorded.module == ours.module or _has_moved(recorded, ours)
    # Every script has the one module name, and people copy scripts. So there the code must say.
    are_scripts = recorded.module == ours.module
    is_copy = are_scripts and (recorded.code == ours.code or not is_root)
    return is_copy or Path(recorded.file).name == Path(ours.file).name or _has_moved(recorded, ours)


def describe_difference(recorded: Origin, ours: Origin) -> str:
    """Say why a declaration is not the recorded one."""
    changed = [path.removeprefix(STEP_MARK) for path in _changed_captures(recorded, ours)]
    if changed and recorded.function == ours.function:
        return f"the {ours.name} here has captured another value for `{changed[0]}`"
    return f"it used {_place_of(recorded)}, and the {ours.name} here is {_place_of(ours)}"


def _place_of(origin: Origin) -> str:
    return f"{origin.function} of {origin.file if origin.module == SCRIPT and origin.file else origin.module}"


def _changed_captures(recorded: Origin, ours: Origin) -> dict[str, str]:
    """Return the recorded digests of the values that both have captured and that differ.

    An edit may make a function capture more, or less, so the others do not count.
    """
    known = dict(recorded.captured)
    return {path: known[path] for path, value in ours.captured if known.get(path, value) != value}


def _has_moved(recorded: Origin, ours: Origin) -> bool:
    """Return whether the recorded function has moved, and is not a namesake that lives elsewhere.

    That its file is missing proves nothing, except on the machine that had it.
    """
    if not recorded.file:
        return False
    with suppress(OSError):
        definition = rb"\bdef\s+%s\b" % re.escape(recorded.function.rpartition(".")[2].encode())
        if recorded.file != ours.file and re.search(definition, Path(recorded.file).read_bytes()):
            return False
    return recorded.file == ours.file or recorded.host == ours.host or recorded.text == ours.text
