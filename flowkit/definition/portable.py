"""Sending code and values between a worker and its steps' processes. Nothing here is ever stored.

It is pickle, which sends a function or a class as its name, with one addition. A function that another
interpreter could not import is copied: a closure, a lambda, or one from a notebook. So is one from a script
with no `__main__` guard, since importing that would run it again. A class is never copied.
"""

import ast
import dis
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import lru_cache, reduce
from importlib import import_module
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import msgspec

from flowkit.definition.declaration import Declaration
from flowkit.errors import PlanError
from flowkit.values.failures import rebuild_error, record_error
from projections.flows.events import ErrorRecord

SCRIPT = "__main__"
IMPORTED_SCRIPT = "__mp_main__"
"""What the worker's script is called in a step's process. `multiprocessing` has made the name well known."""
GUARD = 'put what the script does under `if __name__ == "__main__":`'


@dataclass
class Propagated:
    """Context variables with their values, which unpack as a dict. Pack them after the code."""

    values: dict[ContextVar[Any], object]


class Packer(pickle.Pickler):
    """Pickles one thing. `homes` remembers, from one to the next, which module has each context variable."""

    def __init__(self, homes: dict[ContextVar[Any], tuple[str, str] | None] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.modules: dict[str, ModuleType] = {}
        """Those that the other side must import."""
        self._homes = {} if homes is None else homes
        self._copied_variables: set[ContextVar[Any]] = set()
        self._copied_globals: dict[int, dict[str, Any]] = {}

    def pack(self, value: object, what: str) -> bytes:
        try:
            self.dump(value)
        except _LocalClass as error:
            raise PlanError("not_portable", f"{what} cannot be sent to another process: {error}") from None
        except (MemoryError, PlanError):
            raise
        except Exception as error:
            message = (
                f"{what} cannot be sent to another process ({error}): "
                "make locks, clients and open files inside the action, or in a module that it imports"
            )
            raise PlanError("not_portable", message) from error
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        match value:
            case type() if not self._is_importable(value):
                if value.__module__ == SCRIPT or "<locals>" in value.__qualname__:
                    raise _LocalClass(value)
            case type():
                pass
            case BaseException():  # Pickle would call its constructor, usually with the wrong arguments.
                return unpack_error, (pack_error(value, masking=False),)
            case CellType():
                with suppress(ValueError):  # It is empty.
                    return _new_cell, (), (value.cell_contents,), None, None, _fill_cell
                return _new_cell, ()
            case ModuleType():
                return import_module, (self._needs(value.__name__),)
            case MethodType() if isinstance(value.__func__, FunctionType):
                return _bind, (value.__func__, value.__self__)
            case ContextVar():
                return self._variable(value)
            case Propagated(values):
                return dict, ({self._reachable(variable): each for variable, each in values.items()},)
            case Declaration():
                return _DeclarationElsewhere, (value.name,), {"fn": value.code}
            case _ if callable(value) and isinstance(getattr(value, "__qualname__", None), str):
                return self._function(value)
        return NotImplemented

    def _function(self, function: Any) -> Any:
        module, name = getattr(function, "__module__", None) or "", function.__qualname__
        code = getattr(function, "__code__", None)
        line = code.co_firstlineno if code else 0
        if _can_import(module, line):
            found = _find(module, name)
            if isinstance(found, Declaration) and found.code is function:
                return _import, (self._needs(module), f"{name}.code")
            if found is function:
                self._needs(module)
                return NotImplemented
        if not isinstance(function, FunctionType):
            return NotImplemented
        scope, home = function.__globals__, function.__globals__.get("__name__", "")
        used: dict[str, Any] = {}
        given: str | dict[str, Any]
        if _can_import(home, line) and vars(sys.modules[home]) is scope:
            given = self._needs(home)
        else:
            given = self._copied_globals.setdefault(id(scope), {"__name__": home})
            used = dict(_globals_read_by(function.__code__, scope))
        described = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
        attributes = {each: getattr(function, each) for each in described} | vars(function)
        attributes.pop("__signature__", None)
        arguments = marshal.dumps(function.__code__), given, function.__closure__
        return _new_function, arguments, (used, attributes), None, None, _fill_function

    def _home_of(self, variable: ContextVar[Any]) -> tuple[str, str] | None:
        if variable not in self._homes:
            self._homes[variable] = next(_names_of(variable), None)
        return self._homes[variable]

    def _reachable(self, variable: ContextVar[Any]) -> ContextVar[Any]:
        """Refuse one of which the other side might make its own, and silently read the default."""
        is_the_scripts = any(value is variable for _, value in _members(sys.modules[SCRIPT]))
        if not (self._home_of(variable) or variable in self._copied_variables or is_the_scripts):
            message = f"no other process can find the context variable {variable.name!r}: make it a global"
            raise PlanError("not_portable", message)
        return variable

    def _variable(self, variable: ContextVar[Any]) -> Any:
        if home := self._home_of(variable):
            return _import, (self._needs(home[0]), home[1])
        self._copied_variables.add(variable)
        try:
            return _new_variable, (variable.name, Context().run(variable.get))
        except LookupError:
            return _new_variable, (variable.name,)

    def _is_importable(self, kind: type) -> bool:
        is_found = _can_import(kind.__module__) and _find(kind.__module__, kind.__qualname__) is kind
        return bool(is_found and self._needs(kind.__module__))

    def _needs(self, module: str) -> str:
        self.modules[module] = sys.modules[module]
        return module


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(SCRIPT if module == IMPORTED_SCRIPT else module, name)


def unpack(data: bytes) -> Any:
    return _Unpacker(io.BytesIO(data)).load()


def pack_error(error: BaseException, *, masking: bool = True) -> bytes:
    """Describe an error as the journal would. Its kind of fault is left for the worker to look up."""
    record = msgspec.structs.replace(record_error(error, masking=masking), fault="")
    return msgspec.json.encode(record).replace(f'"{IMPORTED_SCRIPT}:'.encode(), f'"{SCRIPT}:'.encode())


def unpack_error(data: bytes) -> Exception:
    return rebuild_error(msgspec.json.decode(data, type=ErrorRecord))


def refuse_node(name: str) -> NoReturn:
    message = f"an action with process=True runs no nodes: run {name} from its caller, or call `{name}.fn`"
    raise PlanError("outside_step", message)


class _DeclarationElsewhere:
    """An action that copied code refers to. Only its bare function is of any use there."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *arguments: object, **named: object) -> NoReturn:
        refuse_node(self.name)


class _LocalClass(Exception):
    def __init__(self, kind: type) -> None:
        is_in_script = "<locals>" not in kind.__qualname__ and _script_source()
        fix = GUARD if is_in_script else "define it at the top level of a module, and import it from there"
        super().__init__(f"the class {kind.__qualname__} cannot be imported there, so {fix}")


def _can_import(module: str, line: int = 0) -> bool:
    """Return whether another interpreter can import a module, and would then run this line of it."""
    if module == SCRIPT:
        guards = _guards_in(_script_source())
        return bool(guards) and not any(line in guard for guard in guards)
    found = sys.modules.get(module)
    return bool(getattr(found, "__spec__", None) or getattr(found, "__file__", None))


def _script_source() -> str:
    return "".join(linecache.getlines(getattr(sys.modules[SCRIPT], "__file__", None) or ""))


@lru_cache(maxsize=1)
def _guards_in(source: str) -> list[range]:
    """Return the lines of each top-level `if` that tests `__name__`."""
    return [
        range(statement.lineno, (statement.end_lineno or 0) + 1)
        for statement in ast.parse(source).body
        if isinstance(statement, ast.If)
        and any(isinstance(node, ast.Name) and node.id == "__name__" for node in ast.walk(statement.test))
    ]


def _globals_read_by(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval in scope:
            yield instruction.argval, (value := scope[instruction.argval])
            if isinstance(value, ModuleType):
                yield from _submodules_named(value.__name__, code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read_by(constant, scope)


def _submodules_named(package: str, names: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    """After `import xml.dom`, code reads the global `xml`, and importing only that would not do."""
    for inner in (f"{package}.{name}" for name in names):
        if inner in sys.modules:
            yield inner, sys.modules[inner]
            yield from _submodules_named(inner, names)


def _names_of(variable: ContextVar[Any]) -> Iterator[tuple[str, str]]:
    """Yield where a variable can be imported: from a module, or from a class or an object in one."""
    modules = [(name, each) for name, each in sys.modules.copy().items() if type(each) is ModuleType]
    modules.sort(key=lambda each: each[0] == SCRIPT)  # It may have imported the variable under its guard.
    outer = [
        (name, *member) for name, each in modules if name != IMPORTED_SCRIPT for member in _members(each)
    ]
    inner = (
        (module, f"{name}.{attribute}", value)
        for module, name, holder in outer
        if type(holder) not in (ModuleType, FunctionType)
        for attribute, value in _members(holder)
    )
    for module, name, value in chain(outer, inner):
        if value is variable and _can_import(module):
            yield module, name


def _members(holder: object) -> list[tuple[str, object]]:
    with suppress(Exception):  # Not `vars`, which would set off lazy objects.
        return list(object.__getattribute__(holder, "__dict__").items())
    return []


def _find(module: str, name: str) -> object:
    with suppress(AttributeError):
        return reduce(getattr, name.split("."), sys.modules[module])
    return None


# What the other side calls as it unpacks


def _import(module: str, name: str) -> object:
    return reduce(getattr, name.split("."), import_module(module))


def _bind(function: Callable[..., Any], instance: object) -> MethodType:
    return MethodType(function, instance)


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def _new_function(code: bytes, scope: str | dict[str, Any], cells: tuple[CellType, ...] | None) -> object:
    scope = vars(import_module(scope)) if isinstance(scope, str) else scope
    return FunctionType(marshal.loads(code), scope, closure=cells)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    used, attributes = state
    function.__globals__.update(used)
    function.__globals__.setdefault("__builtins__", __builtins__)
    for name, value in attributes.items():
        setattr(function, name, value)


def _new_variable(name: str, *default: object) -> ContextVar[Any]:
    return ContextVar(name, default=default[0]) if default else ContextVar(name)
