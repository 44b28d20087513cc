"""What any command line needs: printing stored text, reading what is typed, importing the user's code."""

import importlib
import importlib.util
import json
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

import click
import msgspec

from journal.common.terminal import one_line, printable_json


def say(line: str, *, err: bool = False) -> None:
    """Print one line."""
    click.echo(one_line(line), err=err)


def say_json(value: object) -> None:
    """Print one line of JSON."""
    click.echo(printable_json(msgspec.json.encode(value)).encode())


def elapsed(ms: float, decimals: int = 1) -> str:
    """Return a length of time in the largest unit that suits it."""
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if ms >= size:
            return f"{round(ms / size, decimals):g} {unit}"
    return f"{max(ms, 0):.0f} ms"


def repeated_key(text: str) -> str | None:
    """Return a key that an object in some valid JSON has twice. A parser would drop one of its values."""
    repeated: list[str] = []

    def note(pairs: list[tuple[str, object]]) -> None:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)

    json.loads(text, object_pairs_hook=note, parse_int=str)
    return next(iter(repeated), None)


def import_source(source: str) -> ModuleType:
    """Import a module by its name, or by the path of its `.py` file."""
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    # Under the name that its neighbours import it by, so that they get the same classes.
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))  # As `python file.py` does.
    name = ".".join(parts)
    if root != path.parent:
        return importlib.import_module(name)
    if (loaded := sys.modules.get(name)) is not None:
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
        name = f"_{name}_{len(sys.modules)}"  # A projections.py must not replace the package.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
