"""Opening the journal that holds a square, and turning a failure to open it into a `SquareError`."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from journal import Clock, Journal, JournalError, Location
from journal.common.journal_files import LEGACY_SQUARE_ID
from journal.common.locations import is_url, shown
from journal.errors import Damaged, Foreign, Missing, TooNew
from journal.journal import Mode
from projections import square as facts
from square.errors import SquareError, invalid


def is_file(location: str) -> bool:
    """Return whether a location is a path, as opposed to memory or a database's URL."""
    return location != ":memory:" and not is_url(location)


def display_location(location: str) -> str:
    """Return a location as it is shown: with the home folder as `~`, and without a password."""
    home = f"{Path('~').expanduser()}/"
    return f"~/{location.removeprefix(home)}" if location.startswith(home) else shown(location)


def with_password(location: str) -> str:
    """Return SQUARE_LOCATION if it is this location with its password, and otherwise the location."""
    given = os.environ.get("SQUARE_LOCATION", "").strip()
    return given if shown(given) == location else location


def refuse_url(location: Location, why: str) -> None:
    """Refuse a URL where only a file will do."""
    if is_url(location):
        raise invalid(f"{shown(location)} is a URL, and {why}: give a path")


def open_journal(location: Location, mode: Mode, clock: Clock | None = None) -> Journal:
    """Open a journal, without the square's projection."""
    with as_square_errors(location):
        return Journal(location, mode=mode, clock=clock)


def require_square(journal: Journal) -> None:
    """Refuse a journal in which no square has been built."""
    with journal.read() as tx:
        if not facts.is_built(tx):
            raise SquareError(
                "not_found", f"{journal.location} holds no square: build one there, or check the location"
            )


def attach_square(journal: Journal) -> Journal:
    """Make the tables of the square in a journal usable, and return the journal."""
    with as_square_errors(journal.location):
        require_square(journal)
        journal.attach(projections=[facts.PROJECTION])
    return journal


@contextmanager
def as_square_errors(location: Location) -> Iterator[None]:
    """Turn the journal's errors about a location into `SquareError`."""
    try:
        yield
    except Foreign as error:
        if error.application_id != LEGACY_SQUARE_ID:
            raise invalid(str(error), reason="not_a_square") from error
        command = shlex.join(["square", "--location", os.fspath(location), "migrate"])
        raise invalid(
            f"{location} is in an older format: convert it, with nothing lost, by running\n{command}",
            reason="migration_required",
            command=command,
        ) from None
    except Missing as error:
        raise SquareError("not_found", str(error)) from error
    except (Damaged, TooNew) as error:
        raise invalid(str(error)) from error
    except JournalError as error:
        raise SquareError("unavailable", str(error)) from error
