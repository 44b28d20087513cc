"""Telling someone how to get an optional part of flowsquare."""

import shlex
import sys
from importlib.util import find_spec


def needs_extra(what: str, extra: str) -> str:
    """Return a message that ends with the command that installs an extra into this interpreter.

    The command names the extra's packages, so it works wherever flowsquare itself came from.
    """
    from importlib.metadata import requires  # Slow to import, and only an error needs it.

    declared = (requirement.partition(";") for requirement in requires("flowsquare") or ())
    packages = [package.strip() for package, _, marker in declared if extra in shlex.split(marker)]
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv makes environments without it.
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return f"{what} needs the extra `{extra}`: run {shlex.join([*installer, *packages])}"
