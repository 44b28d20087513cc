"""One run of the command: which square it acts in, under which name, and how it prints its answer.

Everything is printed through `Call`, which escapes control characters in stored text.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from journal import Clock
from journal.cli.programs import MISUSED, shared_option
from journal.common.locations import shown
from journal.common.terminal import one_line, printable, printable_json
from square.application import Application
from square.environment import public_square, sessions_in
from square.errors import SquareError, invalid
from square.limits import Timings, read_variable
from square.reading.opening import with_password
from square.square import Square

if TYPE_CHECKING:
    from square.delivery.ledger import Ledger
    from square.delivery.ownership import SessionNames

REFUSED = 1
"""The exit code when the square said no, or is not there."""


class _PresetClock(Clock):
    """The clock of SQUARE_NOW_MS. It stands still until the first wait, then runs so that waits end."""

    def __init__(self, at: int) -> None:
        self._at = at
        self._running_since: float | None = None

    def now(self) -> int:
        elapsed = 0 if self._running_since is None else time.monotonic() - self._running_since
        return self._at + int(elapsed * 1000)

    def seconds_until(self, at: int) -> float:
        self._running_since = self._running_since or time.monotonic()
        return super().seconds_until(at)


class Call(ExitStack):
    """The settings and output that every subcommand is given. On exit it closes what it opened."""

    def __init__(self) -> None:
        super().__init__()
        self.given_location = os.environ.get("SQUARE_LOCATION", "").strip() or None
        self._name_variable = os.environ.get("SQUARE_PARTICIPANT_NAME", "").strip() or None
        self._name_option: str | None = None
        self.wants_json = False

    @property
    def given_name(self) -> str | None:
        """The name that --as gives, or else SQUARE_PARTICIPANT_NAME."""
        return self._name_variable if self._name_option is None else self._name_option

    @given_name.setter
    def given_name(self, name: str | None) -> None:
        self._name_option = name

    @property
    def location(self) -> str:
        """Where the square is."""
        if not self.given_location:
            raise invalid("no square is named: pass --location PATH, or set SQUARE_LOCATION")
        return with_password(self.given_location)

    @property
    def name(self) -> str:
        """Who is acting: whoever was named, or else the only name that this session has in the square."""
        if self._name_option is None and (session_names := self._session_names(self.square)):
            from square.delivery.lifecycle import acting_name  # Only a host's session needs it.

            self._name_variable = acting_name(session_names, self._name_variable)
        if self.given_name is None:
            raise invalid("no participant is named: pass --as NAME, or set SQUARE_PARTICIPANT_NAME")
        return self.given_name

    def clock(self) -> Clock:
        """Return the system's clock, unless SQUARE_NOW_MS sets the time."""
        at = read_variable(os.environ, "SQUARE_NOW_MS", least=0)
        return Clock() if at is None else _PresetClock(at)

    def square(self, *, read_only: bool = True) -> Square:
        """Open the square that was named, or the project's public one, or else the session's only one."""
        timings = Timings.from_environment(os.environ)
        if not self.given_location:
            public = public_square(Path())
            self.given_location = str(public) if public else self.square_of_session()
        return self.enter_context(
            Square.open(self.location, read_only=read_only, clock=self.clock(), timings=timings)
        )

    def square_of_session(self) -> str | None:
        """Return where the calling session has a name, if anywhere. Refuse to choose among several."""
        if not sessions_in(os.environ):
            return None
        from square.delivery.session import Session  # Only a host's session needs it.

        ledger = self.ledger()
        with ledger.journal.read() as tx:
            session = Session.calling(tx, os.environ)
        places = sorted({binding.seat.location for binding in ledger.bindings(session.id)})
        if len(places) > 1:
            choices = ", ".join(map(shown, places))
            raise invalid(f"this session is in several squares: pass --location with one of {choices}")
        return places[0] if places else None

    def application(self) -> Application:
        """Open the square to act in it."""
        name, square = self.name, self.square(read_only=False)
        return Application(square, name, self._session_names(lambda: square))

    def ledger(self) -> "Ledger":
        """Open this user's host ledger for the rest of the call."""
        from square.delivery.ledger import Ledger, ledger_path  # Only a host's session needs it.

        timings = Timings.from_environment(os.environ)
        return self.enter_context(Ledger(ledger_path(os.environ), clock=self.clock(), timings=timings))

    def _session_names(self, square: Callable[[], Square]) -> "SessionNames | None":
        if not sessions_in(os.environ):
            return None
        from square.delivery.ownership import SessionNames  # Only a host's session needs these.
        from square.delivery.session import Session

        ledger = self.ledger()
        with ledger.journal.read() as tx:
            session = Session.calling(tx, os.environ)
        return SessionNames(ledger, session, square().journal)

    def command(self, *words: object) -> str:
        """Return a whole command line for the same square and name, ready for a shell."""
        where = ["--location", shown(self.given_location)] if self.given_location else []
        who = ["--as", self.given_name] if self.given_name else []
        return one_line(shlex.join(["square", *where, *who, *map(str, words)]))

    def answer(self, result: object, describe: Callable[[], Iterable[str]]) -> None:
        """Print a result as JSON if that was asked for, and otherwise the lines that describe it."""
        if self.wants_json:
            self.print_json(result)
        else:
            self.print(describe())

    def print(self, lines: Iterable[str], *, to_stderr: bool = False) -> None:
        """Print lines, with their control characters escaped."""
        stream = sys.stderr if to_stderr else sys.stdout
        stream.write(printable("".join(f"{line}\n" for line in lines)))
        stream.flush()

    def print_json(self, value: object) -> None:
        """Print a value as one line of JSON."""
        import json  # Unlike msgspec, it writes the lone surrogates that a migrated square may hold.

        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=msgspec.to_builtins)
        self.print([printable_json(text.encode(errors="backslashreplace"))])

    def refuse(
        self,
        refusal: SquareError,
        *,
        details: Sequence[str] = (),
        commands: Sequence[str] | None = None,
        exit_code: int | None = None,
        to_stderr: bool = True,
    ) -> int:
        """Report a refusal, ending with the commands that would help, and return the exit code."""
        if self.wants_json:
            self.print_json({"error": error_json(refusal)})
        else:
            commands = self.suggested_commands(refusal) if commands is None else commands
            self.print([f"✕ {refusal}", *details, *commands], to_stderr=to_stderr)
        return exit_code or (REFUSED if refusal.code == "not_found" else MISUSED)

    def suggested_commands(self, refusal: SquareError) -> list[str]:
        """Return the commands to suggest after a refusal, whichever command met it."""
        if refusal.facts.get("reason") == "owned_by_another_session":
            return [self.command("join", "--kick")]
        if refusal.code in ("not_joined", "already_done"):
            return [self.command("join")]
        if refusal.facts.get("activity_exists"):
            return [self.command("history", "--at", refusal.facts["activity_id"])]
        if refusal.facts.get("reason") in ("never_joined", "not_standing", "unmatched_mention"):
            return [self.command("participants")]
        return []


def shared_options() -> list[click.Parameter]:
    """Return the options that may stand before a subcommand or after it."""
    where, who = "The square. Default: $SQUARE_LOCATION.", "Who acts. Default: $SQUARE_PARTICIPANT_NAME."
    return [
        shared_option("--location", "given_location", metavar="PATH", help=where),
        shared_option("--as", "given_name", metavar="NAME", help=who),
        shared_option("--json", "wants_json", is_flag=True, help="Answer in JSON."),
    ]


def command(
    name: str, kind: type[click.Command] = click.Command
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Declare a subcommand: a function that takes the `Call` first, and may return an exit code."""

    def declare(function: Callable[..., int | None]) -> click.Command:
        declared = click.command(name, cls=kind)(click.pass_obj(function))
        declared.params += shared_options()
        return declared

    return declare


def error_json(refusal: SquareError) -> dict[str, Any]:
    """Return a refusal as programs get it."""
    return {"code": refusal.code, "message": refusal.message, "facts": _in_camel_case(refusal.facts)}


def _in_camel_case(value: Any) -> Any:
    if isinstance(value, list):
        return [_in_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    # The keys of `suggestions` are what someone typed.
    return {
        key[0] + key.title().replace("_", "")[1:]: item if key == "suggestions" else _in_camel_case(item)
        for key, item in value.items()
    }
