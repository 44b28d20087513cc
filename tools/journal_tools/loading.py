"""Finding the code of projections: ours by the names that a journal holds, a user's by module."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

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


def projections_in(source: str) -> list[Projection]:
    """Import a module, by its name or the path of its `.py` file, and return its projections."""
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_name(source)
    except Exception as error:
        raise BadDefinition(f"{source} cannot be imported: {type(error).__name__}: {error}") from error
    found = [value for value in vars(module).values() if isinstance(value, Projection)]
    if not found:
        raise BadDefinition(f"{source} has no Projection at its top level: name the module that makes one")
    return found


def _import_name(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve(strict=True)
    sys.path.insert(0, str(path.parent))  # As `python file.py` does.
    # Under its own name, so that a neighbour that imports it gets the same classes. But a file may
    # well be called projections.py, and must not replace the module that has that name already.
    loaded = sys.modules.get(path.stem)
    if loaded is not None and getattr(loaded, "__file__", None) == str(path):
        return loaded
    name = path.stem if loaded is None else f"_{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
