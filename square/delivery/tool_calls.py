"""What an agent's call of a tool says about it: whether it works, or only talks in a square."""

import re
import shlex
from itertools import groupby
from pathlib import PurePath

from msgspec import Struct

_LONGEST_COMMAND = 8000
_HELPER_COMMANDS = ("cd", "cat", "echo", "printf", "sleep", "export")
_SEPARATORS = frozenset(";&|()\n")
_ASSIGNMENT = re.compile(r"\w+=")
_VERBS = ("join", "express", "finish", "catch", "listen", "unlisten", "ignore", "hold", "resume", "done")


class SquareCommand(Struct, frozen=True):
    """A command of the square that acts under a name: the one that it gives, if it gives one."""

    verb: str
    name: str | None
    waits: bool = False


class ToolCall(Struct, frozen=True):
    """One call of a tool. `command` is set if the tool is a shell."""

    name: str
    command: str = ""
    in_background: bool = False

    @property
    def is_work(self) -> bool:
        """Whether it does anything besides using a square."""
        if not self.command:
            return bool(self.name) and "square" not in self.name.lower()
        return any(
            words[0] not in ("square", *_HELPER_COMMANDS)
            for words in map(_without_variables, self._commands())
        )

    @property
    def square_commands(self) -> list[SquareCommand]:
        """The square's commands in it that act under a name."""
        if "square" in self.name.lower():
            return [SquareCommand(verb, None) for verb in _VERBS if self.name.endswith(f"_{verb}")]
        found, name = [], None
        for words in self._commands():
            for word in words:
                name = word.partition("=")[2] if word.startswith("SQUARE_PARTICIPANT_NAME=") else name
            verb = next((word for word in words if word in _VERBS), None)
            if verb and "square" in (PurePath(word).name for word in words[: words.index(verb)]):
                given = re.search(r"\0--as[\0=]([^\0]+)", "\0".join(words))
                waits = any(word.startswith("--idle") for word in words)
                found.append(SquareCommand(verb, given[1] if given else name, waits))
        return found

    @property
    def leaves_a_catch_running(self) -> bool:
        """Whether it starts a waiting catch whose output the model will not be waiting for."""
        is_detached = self.in_background or re.search(r"(?<![&>|])&(?![&>])", self.command) is not None
        return is_detached and any(one.waits for one in self.square_commands)

    def _commands(self) -> list[list[str]]:
        """Return the words of each simple command. Here-documents are left out."""
        text = re.sub(
            r"(?s)<<-?\s*['\"]?(\w+)(['\"]?[^\n]*)\n.*?^\s*\1$",
            "",
            self.command[:_LONGEST_COMMAND],
            flags=re.M,
        )
        reader = shlex.shlex(re.sub(r"\d?>&\d|\\\n", " ", text), posix=True, punctuation_chars=";&|()\n")
        reader.whitespace, reader.whitespace_split = " \t\r", True
        words: list[str] = []
        try:
            words.extend(reader)
        except ValueError:  # A quote that is not closed holds the rest.
            words.append("")
        groups = groupby(words, lambda word: bool(word) and set(word) <= _SEPARATORS)
        return [list(group) for is_separator, group in groups if not is_separator]


def _without_variables(words: list[str]) -> list[str]:
    program, *arguments = [word for word in words if not _ASSIGNMENT.match(word)] or ["export"]
    return [PurePath(program).name, *arguments]
