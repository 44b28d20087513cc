"""All that people can depend on by name: Python's names and arguments, commands, flags and routes.

The snapshot has a line for each, with its parts after a colon. `2.id` is an argument's place and name,
and a `=` marks one that may be left out.
"""

import enum
import inspect
import types
import typing
from functools import cached_property
from importlib import import_module
from pathlib import Path

import click
import msgspec

from journal import Journal
from journal_tools.ui.app import application
from journal_tools.ui.console import Console

SNAPSHOT = Path(__file__).with_name("pinned") / "names.txt"

_METHODS = (types.FunctionType, classmethod, staticmethod)
_PACKAGES = ("journal", "projections", "flowkit", "square")
_WITH_ALL = (
    *_PACKAGES,
    *("flowkit.extending", "flowkit.testing", "flowkit.workspace", "square.flows", "square.legacy"),
    *("flowkit.errors", "flowkit.fault", "flowkit.retry", "flowkit.stall", "flowkit.waits.external_job"),
    "projections.square",
)
_DOCUMENTED = {
    "journal.errors": None,
    "journal.salvage": ["salvage", "Salvaged"],
    "journal.stats": ["stats", "Stats"],
    "journal.transfer": ["export_log", "import_log"],
    "square.admission": ["Utterance"],
    "square.catch": ["catch"],
    "square.express": ["express"],
    "square.waking": ["wake"],
}
"""Modules without `__all__` that the docs send people to. `None` takes every class."""
_PROGRAMS = {
    "flowkit": ("flowkit.cli", "main"),
    "journal": ("journal_tools.cli", "main"),
    "square": ("square.cli.program", "square"),
}


def current():
    return dict(sorted([*_python(), *_commands(), *_routes()]))


def pinned():
    lines = (line.partition(":") for line in SNAPSHOT.read_text().splitlines())
    return {name: parts.split() for name, _, parts in lines}


def pin(surface):
    SNAPSHOT.write_text(
        "".join(f"{name}: {' '.join(parts)}".strip() + "\n" for name, parts in surface.items())
    )


def losses(old, new):
    """Yield each thing that worked under the old surface, and does not under the new."""
    for name, parts in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        before, after = set(_uses(parts)), set(_uses(new[name]))
        yield from (f"{name} has lost {part}" for part in parts if not after.issuperset(_uses([part])))
        if name.endswith("()"):
            required = (part for part in new[name] if not part.endswith("="))
            yield from (f"{name} now needs {part}" for part in required if part.split(".")[-1] not in before)


def _uses(parts):
    """What has a place can also be given by name, and what may be left out can also be given."""
    for part in parts:
        for form in (part, part.split(".")[-1]):
            yield from (form, form.removesuffix("="))


def _python():
    for where, names in {**dict.fromkeys(_WITH_ALL), **_DOCUMENTED}.items():
        module = import_module(where)
        classes = [name for name, value in vars(module).items() if inspect.isclass(value)]
        for name in names or getattr(module, "__all__", classes):
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield f"{where}.{name}()", _arguments(value)
            elif inspect.isclass(value) and _is_ours(value):
                yield from _class(f"{where}.{name}", value)
            else:
                yield f"{where}.{name}", []


def _class(path, kind):
    members = {
        name: value for base in kind.__mro__[::-1] if _is_ours(base) for name, value in vars(base).items()
    }
    if issubclass(kind, enum.Enum):
        yield path, list(kind.__members__)
    elif issubclass(kind, Exception):
        yield path, [f"code={kind.code}"] if isinstance(members.get("code"), str) else []
    elif issubclass(kind, msgspec.Struct | tuple):
        yield path, _arguments(kind)  # Mostly results, which may gain fields.
    elif "__init__" in members:
        yield f"{path}()", _arguments(kind)
    else:
        yield path, []
    for name, member in members.items():
        # A member without a docstring is for the package's other parts.
        if not name.startswith("_") and isinstance(member, property | cached_property) and member.__doc__:
            yield f"{path}.{name}", []
        elif not name.startswith("_") and isinstance(member, _METHODS) and member.__doc__:
            yield f"{path}.{name}()", _arguments(getattr(kind, name))


def _arguments(function):
    parts, parameters = [], inspect.signature(function).parameters.values()
    for place, each in enumerate((each for each in parameters if each.name != "self"), 1):
        if typing.get_origin(each.annotation) is typing.Unpack:
            parts += [f"{option}=" for option in typing.get_args(each.annotation)[0].__annotations__]
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            parts.append("*=" if each.kind is each.VAR_POSITIONAL else "**=")
        else:
            where = "" if each.kind is each.KEYWORD_ONLY else f"{place}."
            parts.append(f"{where}{each.name}{'' if each.default is each.empty else '='}")
    return parts


def _is_ours(kind):
    return kind.__module__.partition(".")[0] in _PACKAGES


def _commands():
    def walk(path, command):
        options = [each for each in command.params if isinstance(each, click.Option)]
        arguments = [f"#{place}" for place in range(1, len(command.params) - len(options) + 1)]
        yield path, [*arguments, *(flag for each in options for flag in (*each.opts, *each.secondary_opts))]
        if isinstance(command, click.Group):
            context = click.Context(command)
            for name in command.list_commands(context):
                yield from walk(f"{path} {name}", command.get_command(context, name))

    for program, (module, name) in _PROGRAMS.items():
        yield from walk(f"$ {program}", getattr(import_module(module), name))


def _routes():
    with Journal(":memory:") as journal:
        guard = application(Console(journal, read_only=False), "TOKEN")
    [site] = [part for part in vars(guard).values() if hasattr(part, "routes")]
    methods = {}
    for route in site.routes:
        methods.setdefault(f"console {route.path}", []).extend(sorted(getattr(route, "methods", ["GET"])))
    return methods.items()
