"""All that people can depend on by name, as docs/reference/api.md defines it.

The snapshot has a line for each, with its parts after a colon. `2.id` is an argument's place and name,
and a `=` marks one that may be left out.
"""

import enum
import inspect
import re
import types
import typing
from importlib import import_module

import click
import msgspec

from journal import Journal
from journal_tools.ui.app import application
from journal_tools.ui.console import Console
from square import Timings
from square.cli.program import ALIASES
from square.delivery.transports import transports
from square.hosts.mcp import TOOLS
from tools.evidence.api_pages import PAGES, attributes, fields
from tools.harness.processes import ROOT

SNAPSHOT = ROOT / "tests/compat/pinned/names.txt"

_METHODS = (types.FunctionType, classmethod, staticmethod)
_PACKAGES = ("journal", "projections", "flowkit", "square")
_PROGRAMS = {
    "flowkit": ("flowkit.cli", "main"),
    "journal": ("journal_tools.cli", "main"),
    "square": ("square.cli.program", "square"),
}


def current():
    return dict(sorted([*_python(), *_commands(), *_routes(), *_tools(), *_variables()]))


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
    for page in PAGES:
        for where, names in page.modules.items():
            module = import_module(where)
            for name in filter(lambda name: hasattr(module, name), names):
                value, path = getattr(module, name), f"{where}.{name}"
                if inspect.isfunction(value):
                    yield f"{path}()", _arguments(value)
                elif inspect.isclass(value) and _is_ours(value):
                    yield from _class(path, value, page.members(value))
                    if name in page.may_be_called:
                        yield f"{path}()", _constructor(value, page.members(value))
                else:
                    yield path, []
        for path, kind in page.given.items():
            yield from _class(path, kind, page.members(kind))


def _class(path, kind, listed):
    """Yield a class with its attributes, and then each of its methods."""
    members = sorted(listed & attributes(kind))
    methods = [name for name in members if isinstance(inspect.getattr_static(kind, name, None), _METHODS)]
    parts = [name for name in members if name not in methods]
    if issubclass(kind, enum.Enum):
        parts += kind.__members__
    if issubclass(kind, BaseException) and isinstance(getattr(kind, "code", None), str):
        parts.append(f"code={kind.code}")
    yield path, parts
    yield from ((f"{path}.{name}()", _arguments(getattr(kind, name))) for name in methods)


def _constructor(kind, listed):
    if not fields(kind):
        return _arguments(kind.__init__ if issubclass(kind, BaseException) else kind)
    parts = [part.split(".")[-1] if part.endswith("=") else part for part in _arguments(kind)]
    return [part for part in parts if not part.endswith("=") or part[:-1] in listed]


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
            for name in (*command.list_commands(context), *(ALIASES if path == "$ square" else ())):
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


def _tools():
    for name, tool in TOOLS.items():
        arguments = msgspec.structs.fields(tool)
        yield f"mcp {name}()", [each.encode_name + ("" if each.required else "=") for each in arguments]


def _variables():
    """Find those that the source spells out, and ask for those whose names it puts together."""
    asked = set()

    class Environment(dict):
        def get(self, name, default=None):
            asked.add(name)
            return default

    Timings.from_environment(Environment())
    transports(Environment())
    for path in (path for package in _PACKAGES for path in (ROOT / package).rglob("*.py")):
        asked.update(re.findall(r'"([A-Z_]+)"', path.read_text()))
    return [(f"variable {name}", []) for name in asked if name.startswith(("FLOWKIT_", "SQUARE_"))]
