"""Finding the code of projections: the built-in ones by name, and a user's by module."""

import importlib
from collections.abc import Iterable

import click

from journal.cli.commands import import_source
from journal.errors import BadDefinition
from projections import Projection

BUILT_IN = {"flows": "projections.flows", "host": "projections.host", "square": "projections.square"}
"""By projection name, the module whose `PROJECTION` it is."""


def with_built_in(held: Iterable[str], given: Iterable[Projection]) -> list[Projection]:
    """Return the projections given, and the built-in ones among those that a journal holds."""
    found = {projection.name: projection for projection in given}
    for name in held:
        if name in BUILT_IN and name not in found:
            found[name] = importlib.import_module(BUILT_IN[name]).PROJECTION
    return list(found.values())


def _projections_in(source: str) -> list[Projection]:
    """Import a module, by its name or the path of its `.py` file, and return its projections."""
    try:
        module = import_source(source)
    except Exception as error:
        raise BadDefinition(f"{source} cannot be imported: {type(error).__name__}: {error}") from error
    found = [value for value in vars(module).values() if isinstance(value, Projection)]
    if not found:
        raise BadDefinition(f"{source} has no Projection at its top level: name the module that makes one")
    return found


projections_option = click.option(
    "--projections",
    "given",
    metavar="MODULE",
    multiple=True,
    callback=lambda ctx, option, sources: [each for source in sources for each in _projections_in(source)],
    help="A module name or a .py file that holds projections of your own. May be repeated.",
)
