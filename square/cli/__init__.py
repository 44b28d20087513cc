"""The `square` command. Agents run it for each thing they say, so most of its time is its start."""

import gc
import sys


def main() -> int:
    """Run the command line of this process, and return its exit code."""
    # What imports make lives until exit, so collecting it, then or at the end, only costs time.
    gc.disable()
    from square.cli.program import run

    gc.freeze()
    gc.enable()
    return run(sys.argv[1:])
