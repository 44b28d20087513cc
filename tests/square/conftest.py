import sys
from typing import NamedTuple

import pytest

from journal import ManualClock
from square import Square
from square.cli.program import run
from tests.support.square_clock import NOW


@pytest.fixture
def clock():
    return ManualClock(NOW)


@pytest.fixture
def build(location, clock):
    """Build the square at `location`, on the manual clock, with these names joined."""
    built = []

    def build(*names, **options):
        built.append(Square.build(location, "We ship today.", **{"clock": clock, **options}))
        return built[-1], *(built[-1].join(name) for name in names)

    yield build
    for square in built:
        square.close()


class Ran(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(location, clock, tmp_path, monkeypatch, capsys):
    """Run the command in this process, on `location` and at the manual clock's time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SQUARE_LOCATION", location)

    def cli(*arguments, stdin=b""):
        monkeypatch.setenv("SQUARE_NOW_MS", str(clock.now()))
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as piped:
            monkeypatch.setattr(sys, "stdin", piped)
            code = run([str(argument) for argument in arguments])
        return Ran(code, *capsys.readouterr())

    return cli
