"""The `square` command. Agents run it for each thing they say, so most of its time is its start and end."""

import gc
import io
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    """Run the command line of this process, and exit."""
    # What imports make lives until exit, so collecting it only costs time.
    gc.disable()
    from square.cli.program import run

    gc.freeze()
    gc.set_threshold(20_000)  # The subcommand and the store have yet to be imported.
    gc.enable()
    if isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        # Under PYTHONUNBUFFERED, a write that a closing pipe cuts short would pass for a whole one.
        sys.stdout = os.fdopen(sys.stdout.fileno(), "w", closefd=False)
    # Everything has been closed and flushed, and taking the modules apart would only cost more.
    os._exit(run(sys.argv[1:]))
