"""Running trials, each in a process of its own."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]


class Measured(NamedTuple):
    figure: float
    megabytes: float


class Series(NamedTuple):
    """What one trial measured, round by round."""

    figures: tuple[float, ...]
    megabytes: tuple[float, ...]


class Bench:
    """`locate(subject)` gives a place that nothing has used yet."""

    def __init__(self, folder, rounds, locate=None):
        self.folder = Path(folder)
        self.rounds = rounds
        # No agent session of whoever runs this may show through to the square.
        self.environment = {"PATH": os.defpath, "HOME": str(folder)}
        self._locate = locate or (lambda subject: self.new_file())
        self._files = 0
        self._chance = random.Random(0)

    def new_file(self):
        self._files += 1
        return str(self.folder / f"{self._files}.db")

    def in_turn(self, *trials, rounds=None, shuffled=True):
        """Call the trials round after round, so that a slow spell of the machine hits all.

        The order is shuffled, or a spell that comes at regular times would keep hitting the same one.
        """
        order, results = list(range(len(trials))), [[] for _ in trials]
        for _ in range(rounds or self.rounds):
            if shuffled:
                self._chance.shuffle(order)
            for index in order:
                results[index].append(trials[index]())
        return [Series(*zip(*column, strict=True)) for column in results]

    def once(self, trial):
        return self.in_turn(trial, rounds=1)[0]

    def figure(self, subject, name, *arguments, location=None):
        """Return a trial that gives the figure which its process prints."""

        def trial():
            with self.started(subject, name, location or self._locate(subject), *arguments) as process:
                return Measured(float(process.stdout.read()), finish(process))

        return trial

    def time_to_line(self, subject, name, expected, *, kill=False):
        """Return a trial that runs a process twice on one file, and times the second's first line."""

        def trial():
            location = self._locate(subject)
            for _ in range(2):
                began = time.perf_counter()
                with self.started(subject, name, location) as process:
                    line = process.stdout.readline().strip()
                    elapsed = time.perf_counter() - began
                    if line != expected:
                        raise SystemExit(f"{subject} {name} printed {line!r}, not {expected!r}")
                    megabytes = finish(process, kill=kill)
            return Measured(elapsed * 1000, megabytes)

        return trial

    def time_of_command(self, *command, expected=""):
        """Return a trial that times a whole process."""

        def trial():
            began = time.perf_counter()
            output = subprocess.check_output(command, env=self.environment, cwd=self.folder, text=True)
            elapsed = time.perf_counter() - began
            if expected not in output:
                raise SystemExit(f"{command} printed {output!r}, without {expected!r}")
            return Measured(elapsed * 1000, 0)

        return trial

    @contextmanager
    def started(self, subject, name, *arguments):
        command = [sys.executable, "-m", f"{__package__}.{subject}", name, *map(str, arguments)]
        with subprocess.Popen(
            command, cwd=ROOT, env=self.environment, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def finish(process, *, kill=False):
    """Wait for a process, which must succeed unless we kill it, and return its peak memory in MB."""
    if kill:
        os.kill(process.pid, signal.SIGKILL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and not kill:
        raise SystemExit(f"{' '.join(process.args)} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
