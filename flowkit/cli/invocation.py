"""One use of the command: the options that subcommands share, and the journal that they name."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any, Literal

import click

from flowkit.cli import display
from flowkit.cli.arguments import SOURCES
from flowkit.definition.declaration import Declaration
from flowkit.errors import Refused
from flowkit.runs.lookup import existing
from flowkit.runs.views import WayOut, ways_out
from journal import Journal, Transaction
from journal.cli.commands import say, say_json
from journal.cli.programs import shared_option
from journal.errors import ReadOnly
from projections.flows import EVENTS, PROJECTION, Run, Status
from projections.flows.projection import holds_runs

if TYPE_CHECKING:
    from flowkit.engine.engine import Engine

VARIABLE = "FLOWKIT_JOURNAL"

run_argument = click.argument("id", metavar="RUN")
input_option = click.option(
    "--input", "-i", "given", metavar="JSON", help=f"An object of the arguments: {SOURCES}."
)
pool_option = click.option(
    "--pool",
    "pools",
    metavar="NAME[=N]",
    multiple=True,
    help="Serve this pool too, with at most N of its runs at once. May be repeated.",
)
limit_option = click.option(
    "--limit", type=click.IntRange(1, 100_000), default=100, show_default=True, help="Show at most this many."
)
by_option = click.option(
    "--by",
    metavar="NAME",
    default=lambda: os.environ.get("USER", ""),
    help="Whose word it is. The default is $USER.",
)
repeat_option = click.option(
    "--repeat",
    metavar="STEP",
    multiple=True,
    help="Allow this irreversible step to run again. May be repeated.",
)


class Invocation:
    """The shared options, from either side of the subcommand, and the ways to use the journal they name."""

    def __init__(self) -> None:
        self.journal_option: str | None = None
        self.as_json = False
        self._shown_location = ""

    @property
    def names_journal(self) -> bool:
        """Whether the option or the variable was given."""
        return self.journal_option is not None or bool(os.environ.get(VARIABLE))

    @property
    def location(self) -> str:
        """The journal's location as it was given. It may hold a password, so it is never printed."""
        location = os.environ.get(VARIABLE) if self.journal_option is None else self.journal_option
        if not location:
            raise Refused("no_journal", f"no journal is named: give --journal app.journal, or set {VARIABLE}")
        return location

    @contextmanager
    def open_journal(self, mode: Literal["read", "write"]) -> Iterator[Journal]:
        """Open a journal that must exist."""
        with Journal(self.location, mode=mode) as journal:
            self.name_in_suggestions(journal)
            with journal.read() as tx:
                has_runs = holds_runs(tx)
            if has_runs:
                journal.attach(projections=[PROJECTION], events=EVENTS)
                yield journal
                return
        # A journal that no flow has used, such as a square's, must not gain our tables by being read.
        with Journal(":memory:", projections=[PROJECTION], events=EVENTS) as empty:
            yield empty

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """Open a read transaction, and change nothing in the journal."""
        with self.open_to_read() as journal, journal.read() as tx:
            yield tx

    @contextmanager
    def open_to_read(self) -> Iterator[Journal]:
        """Open the journal, or a private copy if its tables are those of an earlier version.

        To bring them up to date would lock that version's workers out.
        """
        with ExitStack() as stack:
            try:
                journal = stack.enter_context(self.open_journal("read"))
            except ReadOnly:
                journal = stack.enter_context(_copy_of(self.location))
            yield journal

    @contextmanager
    def open_engine(self, flows: Iterable[Declaration[..., Any]] = ()) -> "Iterator[Engine]":
        """Open an engine without a worker, which can change runs but runs none of their steps."""
        from flowkit.engine.engine import Engine  # The commands that only read start sooner without it.

        with self.open_journal("write") as journal, Engine(journal, flows=flows, worker=False) as engine:
            yield engine

    def name_in_suggestions(self, journal: Journal) -> None:
        """Name this journal in the commands that are suggested from now on."""
        named = os.environ.get(VARIABLE) if self.journal_option is None else None
        # A password cannot be printed, so a variable that holds one serves better than an option.
        self._shown_location = "" if named and "://" in named else journal.location

    def suggest(self, purpose: str, name: str, arguments: list[str], *options: str) -> WayOut:
        """Return another command on the same journal."""
        return WayOut.of(purpose, name, arguments, [*options], self._shown_location)

    def ways_out(self, tx: Transaction, run: Run, code: str = "") -> list[WayOut]:
        """Return the commands that would move a run on."""
        return ways_out(tx, run, self._shown_location, code=code)

    def redirect_user_output(self) -> AbstractContextManager[object]:
        """Send what the user's code prints to standard error, if ours must be JSON and nothing else."""
        return redirect_stdout(sys.stderr) if self.as_json else nullcontext()

    def report(self, engine: "Engine", id: str, line: str, *, code: str = "", **facts: object) -> None:
        """Say what was done to a run, in words or as JSON, and whether it now needs a worker."""
        with engine.journal.read() as tx:
            run = existing(tx, id)
            ways = self.ways_out(tx, run, code) if run.status is Status.PENDING else []
        if self.as_json:
            say_json({"run": id, "status": run.status, **facts, "ways_out": display.ways_json(ways)})
        else:
            say(line)
            display.show_ways(ways)


@contextmanager
def _copy_of(location: str) -> Iterator[Journal]:
    from tempfile import TemporaryDirectory  # Slow to import, and seldom needed.

    from journal.maintenance.copying import restore_all

    with TemporaryDirectory() as folder, Journal(f"{folder}/copy.journal", durability="normal") as copy:
        with Journal(location, mode="read") as journal, journal.read() as reading, copy.write() as writing:
            restore_all(writing, reading.envelopes())
        copy.attach(projections=[PROJECTION], events=EVENTS)
        yield copy


def shared_options() -> list[click.Parameter]:
    """Return the options that may stand on either side of a subcommand."""
    where = f"A file, or a postgresql:// URL. The default is ${VARIABLE}."
    return [
        shared_option("--journal", "-j", "journal_option", metavar="LOCATION", help=where),
        shared_option("--json", "as_json", is_flag=True, help="Print JSON."),
    ]


def subcommand(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a subcommand of a function, which gets the `Invocation` before its own parameters."""

    def make(function: Callable[..., None]) -> click.Command:
        command = click.command(name)(click.pass_obj(function))
        command.params += shared_options()
        return command

    return make
