"""References: values that a plan will have later, and the containers that hold them meanwhile."""

import ast
import copy
import re
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import FrameType, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Union, get_args, get_origin

import msgspec

from flowkit.definition.sources import UNKNOWN, source_around, value_of
from flowkit.errors import PlanError
from flowkit.sites import Site, caller_site, raising_site
from flowkit.values.failures import attributes_of, bare_error
from flowkit.values.forms import field_names, is_model
from journal.core.sizes import (
    MAX_DEPTH,
    Cyclic,
    Outline,
    SizeLimit,
    TooDeep,
    TooLarge,
    check_size,
    outline_of,
)

MAX_CONSTANT_BYTES = 256 << 20

_CONSTANT_LIMIT = SizeLimit(MAX_CONSTANT_BYTES, "write it to a file, and read that in an action")

REFERENCE_REPR = "<flowkit reference"
"""How a reference's `repr` begins. `repr` is allowed, so text that holds this was made from one."""

refuses_tests: ContextVar[bool] = ContextVar("flowkit_refuses_tests", default=True)
"""Whether `is`, `isinstance` and `match` on a reference are refused. Earlier releases let them through, so
the runs that those began need this to be false if they are to finish."""

_OWN_PACKAGES = frozenset(("flowkit.definition", "flowkit.values", "journal.core"))


class NodeBase:
    """What the modules beneath `nodes` need to know of a node. Every instance is a `Node`."""

    __slots__ = ("__weakref__", "site")

    kind: ClassVar[str]
    site: Site | None

    @property
    def name(self) -> str:
        """What to call it in messages."""
        return self.kind


class Known(msgspec.Struct, frozen=True, gc=False):
    """An argument that holds no reference: its JSON, and the value read back from that."""

    data: bytes
    value: Any
    plain: Any = None
    """What its usual JSON gives back, if that is equal and yet not the same."""
    is_default: bool = False
    """Whether the caller left it out."""
    growth: Any = None
    """For a list that plain code keeps passing, its `Growth`."""

    @property
    def keyed(self) -> Any:
        """The value that keys are made of. 0.1.0 read a `StrEnum` as text, wherever text was declared."""
        return self.value if self.plain is None else self.plain


class Reference:
    """The future output of a node, or a part of it. It can be passed on and indexed, and nothing else."""

    __slots__ = ("__node__", "__steps__")

    def __init__(self, node: NodeBase, steps: tuple[tuple[str, Any], ...] = ()) -> None:
        self.__node__ = node
        self.__steps__ = steps

    def __getattr__(self, name: str) -> "Reference":
        if name.startswith("__"):
            raise AttributeError(name)
        return Reference(self.__node__, (*self.__steps__, (".", name)))

    def __getitem__(self, key: object) -> "Reference":
        if not isinstance(key, str | int):
            _refuse("indexed by anything but a string or a number", "compute(lambda a, b: a[b], a, b)")
        return Reference(self.__node__, (*self.__steps__, ("[]", key)))

    def __repr__(self) -> str:
        return f"{REFERENCE_REPR} to {describe(self)}>"

    if not TYPE_CHECKING:  # A type checker wants it to be writable.

        @property
        def __class__(self) -> type:
            """Refuse `isinstance` and class patterns, which read this."""
            frame = sys._getframe(1)
            # Our own code asks several times for each argument that holds a reference, so it goes first.
            if frame.f_globals.get("__package__") not in _OWN_PACKAGES and _asks_class_of_value(frame):
                raise refusal_of_test(caller_site())
            return Reference


def _asks_class_of_value(frame: FrameType) -> bool:
    """Whether the author wants the class of the value. Libraries and debuggers may look at the reference."""
    while frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    if not refuses_tests.get() or (source := source_around(frame.f_code, frame.f_globals)) is None:
        return False
    match source.expression_at(frame):
        case None:  # With no source, code that mentions `Node` may well be asking for that.
            return "Node" not in frame.f_code.co_names
        case ast.MatchClass(cls=classes) | ast.Call(args=[_, classes]):
            names = {**frame.f_globals, **frame.f_locals}
            return depends_on_value(value_of(classes, lambda name: names.get(name, UNKNOWN)))
    return True


def depends_on_value(classes: object) -> bool:
    """Whether a test for a class, a union or a tuple needs the value. A test for `Node` does not."""
    kinds = _members_of(classes)
    return not any(kind is Reference for kind in kinds) and not all(map(_is_part_of_plans, kinds))


def _members_of(classes: object) -> list[object]:
    if type(classes) is not tuple and get_origin(classes) not in (Union, UnionType):
        return [classes]
    parts = classes if type(classes) is tuple else get_args(classes)
    return [kind for part in parts for kind in _members_of(part)]


def _is_part_of_plans(kind: object) -> bool:
    """Whether a class is that of nodes, or of flows, actions or functions, which make them."""
    if not isinstance(kind, type):
        return False
    is_called = any("__call__" in vars(base) for base in kind.__mro__) and field_names(kind) is None
    return issubclass(kind, Awaitable) or (is_called and not issubclass(Reference, kind))


def describe(reference: Reference) -> str:
    """Return a reference as its author wrote it, as in `fetch.output.title`."""
    path = "".join(f".{key}" if how == "." else f"[{key!r}]" for how, key in reference.__steps__)
    return f"{reference.__node__.name}.output{path}"


def follow(reference: Reference, value: Any) -> Any:
    """Return the part of a node's real output that a reference names."""
    for how, key in reference.__steps__:
        try:
            value = getattr(value, key) if how == "." else value[key]
        except (AttributeError, LookupError, TypeError) as error:
            message = f"{describe(reference)} does not exist ({type(error).__name__}: {error})"
            raise PlanError("unresolved_reference", message, reference.__node__.site) from None
    return value


def explain_misuse(error: Exception) -> None:
    """Raise a `PlanError` if `error` comes of taking a node or a reference for a value.

    Code that checks its argument's class, as `str.join` and pydantic do, calls no method that we forbid.
    """
    if isinstance(error, AttributeError) and isinstance(error.obj, NodeBase):
        message = f"{error.obj!r} is a plan, not its result: write `.output.{error.name}`"
        raise PlanError("node_as_value", message, raising_site(error)) from None
    if (isinstance(error, TypeError) and re.search(r"\bReference\b", str(error))) or (
        isinstance(error, ValueError) and REFERENCE_REPR in str(error)
    ):
        raise _no_value_yet("given to an ordinary function or class", _MAP, raising_site(error)) from error


def refusal_of_test(site: Site | None, compared_with: object = UNKNOWN) -> PlanError:
    """Return the refusal of a test that belongs in a `.branch`."""
    test = "..." if compared_with is UNKNOWN else f"value is {compared_with}"
    fix = f"`node.branch(lambda value: {test}, then=..., otherwise=...)`"
    return _no_value_yet("tested with `is`, `isinstance`, `type` or `match`", fix, site)


def _refuse(what: str, fix: str) -> NoReturn:
    raise _no_value_yet(what, fix, caller_site())


def _no_value_yet(what: str, fix: str, site: Site | None) -> PlanError:
    message = (
        f"a node's output has no value while the flow is being planned, so it cannot be {what}: use {fix}"
    )
    return PlanError("planned_value_computed", message, site)


def _forbid(methods: str, what: str, fix: str) -> None:
    for method in methods.split():
        setattr(Reference, f"__{method}__", lambda *arguments, **options: _refuse(what, fix))


_MAP = "`node.map(lambda value: ...)` or `compute(function, node.output)`"
_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_forbid("bool", "tested for truth", "`node.branch(predicate, then=..., otherwise=...)`")
_forbid("eq ne lt le gt ge", "compared", "`node.branch(lambda value: ..., then=..., otherwise=...)`")
_forbid("str format bytes fspath", "made into text", _MAP)
_forbid("iter reversed", "looped over or unpacked", "`each(node.output, function)`, or index it")
_forbid("len contains hash", "measured, searched or used as a key", _MAP)
_forbid("call", "called", _MAP)
_forbid("int float complex index round trunc floor ceil neg pos abs invert", "used as a number", _MAP)
_forbid(f"{_ARITHMETIC} {' '.join(f'r{name}' for name in _ARITHMETIC.split())}", "used in arithmetic", _MAP)


class Template:
    """A container with references inside, taken apart so that it can be filled in."""

    __slots__ = ("model", "names", "parts")

    def __init__(self, model: Any, names: list[Any], parts: list[Any]) -> None:
        self.model = model
        self.names = names
        self.parts = parts


def check_constant(value: object, max_depth: int = MAX_DEPTH) -> None:
    """Refuse a value that is too large or too deep for a plan to copy and to make a key of."""
    check_size(value, _CONSTANT_LIMIT, max_depth, _outline_in_plan)


def _outline_in_plan(value: object) -> Outline:
    if type(value) is Reference:
        return 1, None
    if isinstance(value, BaseException):
        return 1, list((_take_apart(value) or {}).values())
    return (1, None) if isinstance(value, bytes | bytearray) else outline_of(value)  # Bytes are only hashed.


def freeze(value: object) -> Any:
    """Return a reference as it is, a container that holds any as a `Template`, and a copy of other data."""
    if type(value) is Reference:
        return value
    try:
        check_constant(value)
    except Cyclic:
        message = "this value contains itself, so it cannot be stored"
        raise PlanError("cyclic_payload", message, caller_site()) from None
    except TooDeep:
        message = f"this value is nested more than {MAX_DEPTH} deep: flatten it"
        raise PlanError("payload_too_deep", message, caller_site()) from None
    except TooLarge as error:
        raise PlanError(
            "invalid_payload", f"this value cannot be in a plan: {error}", caller_site()
        ) from None
    return _freeze(value)


def _freeze(value: object) -> Any:
    if value is None or type(value) in (bool, int, float, bytes, Reference):
        return value
    if isinstance(value, str):
        if REFERENCE_REPR in value:
            _refuse("made into text", _MAP)
        return value
    if isinstance(value, NodeBase):
        message = f"{value!r} was passed where a value belongs: pass its `.output`"
        raise PlanError("node_as_value", message, caller_site())
    pieces = _take_apart(value)
    if not pieces:
        return _assemble(value, [], []) if type(value) in (list, dict) else value
    parts = [_freeze(part) for part in pieces.values()]
    if any(isinstance(part, Reference | Template) for part in parts):
        return Template(value, list(pieces), parts)
    return value if isinstance(value, BaseException) else _assemble(value, list(pieces), parts)


def fill(frozen: object, value_of: Callable[[Reference], Any]) -> Any:
    """Return a frozen value with each reference replaced."""
    if isinstance(frozen, Reference):
        return value_of(frozen)
    if isinstance(frozen, Template):
        return _assemble(frozen.model, frozen.names, [fill(part, value_of) for part in frozen.parts])
    return frozen


def _take_apart(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, BaseException):
        return {"args": value.args} | dict(attributes_of(value))
    if type(value) is dict:
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    kind: Any = type(value)
    if is_model(kind):
        return dict(value)
    names = field_names(kind)
    return None if names is None else {name: getattr(value, name) for name in names}


def _assemble(model: Any, names: list[Any], parts: list[Any]) -> Any:
    kind: Any = type(model)
    if kind in (list, tuple):
        return kind(parts)
    fields = dict(zip(names, parts, strict=True))
    if kind is dict:
        return fields
    if isinstance(model, tuple):
        return kind(**fields)
    made: Any = bare_error(kind, fields["args"]) if isinstance(model, BaseException) else copy.copy(model)
    for name, part in fields.items():
        if isinstance(made, msgspec.Struct):
            msgspec.structs.force_setattr(made, name, part)
        elif is_model(kind) and name in (made.model_extra or ()):
            made.model_extra[name] = part
        else:
            (BaseException if isinstance(made, BaseException) else object).__setattr__(made, name, part)
    return made
