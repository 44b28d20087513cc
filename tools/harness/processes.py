"""Real processes for tests: started from source text or a command, and always ended."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 60


def command(name, *arguments, **options):
    """Run one of the installed commands to its end."""
    argv = [Path(sys.executable).with_name(name), *map(str, arguments)]
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run(argv, **{"capture_output": True, "text": True, "timeout": PATIENCE, **options})


@contextmanager
def started(*argv, **options):
    """Start a program with piped input and output, and kill it at the end if it still runs."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
    options["env"] = {**options.get("env", os.environ), "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*map(str, argv)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def python(source, *arguments, **options):
    """Start Python on some source text, which may import from this repository."""
    return started(sys.executable, "-c", textwrap.dedent(source), *arguments, **options)


def output_of(source, *arguments, **options):
    """Run Python on some source text, require success, and return what it printed."""
    with python(source, *arguments, **options) as process:
        output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    return output.strip()


def eventually(condition):
    """Wait until `condition()` is true, and return it."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result
