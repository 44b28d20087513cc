"""Showing how far a command's long work has come."""

import sys
import time
from contextlib import ExitStack
from typing import Any

import click

from journal.common.terminal import one_line

_QUIET_SECONDS = 0.5


class ProgressBars(ExitStack):
    """Shows a bar for each stage on a terminal's standard error, once the work has taken a while."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._bar is None:
            if done == total or time.monotonic() < self._quiet_until or not sys.stderr.isatty():
                return
            self._bar = self.enter_context(
                click.progressbar(length=total, label=one_line(stage), file=sys.stderr)
            )
        self._bar.update(done - self._bar.pos)
        if done == total:
            self._bar = None
            self.close()
