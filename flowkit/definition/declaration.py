"""What actions and flows have in common: a name, a contract, and the authority that they ask for."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from types import FunctionType, MappingProxyType
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar

from flowkit.authority.capabilities import pattern_fault
from flowkit.authority.effects import Effects
from flowkit.definition import sources
from flowkit.definition.callbacks import is_library, reached_by
from flowkit.definition.captures import Captures, plain_function
from flowkit.definition.contract import Contract
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.limit import Limit, limits_of
from flowkit.definition.methods import is_method
from flowkit.definition.origins import origin_of, running_statement
from flowkit.definition.raises import Raises, checked_raises
from flowkit.errors import DeclarationError
from flowkit.sites import Site, caller_site
from flowkit.values.error_classes import ErrorClasses
from journal import Duration
from journal.common.durations import checked_milliseconds
from journal.common.names import name_fault
from projections.flows.events import Origin

P = ParamSpec("P")
T = TypeVar("T")

_WRAPPERS = (FunctionType, staticmethod, classmethod, type(cache(id)))


class CommonOptions(TypedDict, total=False):
    """The options that actions and flows share."""

    version: str | int
    """Part of every key. Change it when the code's meaning changes and old results must not be reused."""
    description: str
    raises: Raises
    """The errors that a caller should expect. Its `schema` shows them, and no key depends on them."""
    capabilities: Sequence[str]
    """Narrows what the guarded services allow beneath this declaration. Left out, it inherits."""
    effects: Effects
    pool: str
    """Only workers of this pool run it."""
    concurrency: int | Limit
    """The most that may run at once, across all workers: attempts of an action, or runs of a flow."""
    rate: tuple[int, Duration] | Limit
    """The most that may start in any period, across all workers: `(10, 60)` is ten a minute."""
    annotations: Mapping[str, object]
    """Data for your own tools to read. The engine ignores it."""
    declared_from: "Declaration[..., Any]"
    """Report this declaration's file and line, and not the wrapper's that is making a new one."""


class Declaration(Generic[P, T]):
    """An action or a flow. Calling one plans work, and runs nothing."""

    must_use = False
    """Whether ignoring its result is a mistake."""
    built_in = False
    """Whether it is a wait, which every engine can run without having been told of it."""

    def __init__(
        self,
        contract: Contract,
        fn: Callable[..., Any] | None,
        options: CommonOptions,
        known: Collection[str],
    ) -> None:
        self.name = checked_name(contract.name, "a name")
        self.contract = contract
        self.code = fn
        if unknown := options.keys() - known:
            listed = ", ".join(sorted(known))
            raise DeclarationError(f"{self.name} has no option {min(unknown)!r}: there are {listed}")
        self.version = str(options["version"]) if "version" in options else None
        self.description = (
            options.get("description") or (fn and inspect.getdoc(getattr(fn, "func", fn))) or ""
        )
        self.capabilities = checked_capabilities(options.get("capabilities"), self.name)
        self.effects = options.get("effects")
        if not isinstance(self.effects, Effects | None):
            raise DeclarationError(f"the effects of {self.name} must be an Effects(...): {self.effects!r}")
        self.pool = checked_name(options["pool"], "a pool") if "pool" in options else ""
        self.limits = limits_of(contract, options)
        self.annotations = MappingProxyType(dict(options.get("annotations", {})))
        self.site: Site | None = (
            options["declared_from"].site if "declared_from" in options else caller_site()
        )
        function = fn and plain_function(fn)
        self.package = (getattr(function, "__module__", None) or "").partition(".")[0]
        self.function = (getattr(function, "__module__", None), getattr(function, "__qualname__", self.name))
        """The module and the name of its function."""
        self.raises = checked_raises(options.get("raises"), self.name, self.package)
        """The classes of its declared errors, or nothing if it does not say."""
        self.__doc__ = self.description
        contract.check_now_if_possible()
        for each in own_functions(fn, self.package):
            sources.remember(each)
        self.captures = Captures(fn, self.package) if fn and contract.is_named_after_function else None
        self.declared_in = running_statement() if self.captures and self.captures.live else None

    @cached_property
    def origin(self) -> Origin | None:
        """What tells it from its namesakes. One that was given a name has none."""
        return origin_of(self.name, self.code, self.captures) if self.code and self.captures else None

    @cached_property
    def reached(self) -> tuple["Declaration[..., Any]", ...]:
        """The other declarations that its code names, itself or through others."""
        pending: list[Declaration[..., Any]] = [self]
        seen = dict.fromkeys(pending)
        while pending:
            unseen = [each for each in dict.fromkeys(pending.pop().reaches()) if each not in seen]
            seen |= dict.fromkeys(unseen)
            pending += unseen
        return tuple(seen)[1:]

    @cached_property
    def error_classes(self) -> ErrorClasses:
        """The errors that it declares, and then those of the declarations that it reaches."""
        reached = (kind for each in self.reached for kind in each.raises or ())
        return tuple(dict.fromkeys((*(self.raises or ()), *reached)))

    def schema(self) -> dict[str, Any]:
        """Return the JSON Schemas of its `input` and its `result`, and its declared `errors` if it says."""
        from flowkit.definition.schemas import schema_of  # Only a catalog pays for it.

        return schema_of(self.contract, self.raises)

    @cached_property
    def products_reached(self) -> tuple[Origin, ...]:
        """The origins of the factories' products among those that it reaches."""
        return tuple(each.origin for each in self.reached if each.origin and each.origin.captured)

    def redefines(self, earlier: "Declaration[..., Any]") -> bool:
        """Return whether this is an earlier declaration of its name again, and not another object's."""
        if self.function != earlier.function:
            return False
        if not (self.declared_in and earlier.declared_in and self.captures and earlier.captures):
            return True
        ours, theirs = (set(map(id, each.live)) for each in (self.captures, earlier.captures))
        return ours == theirs or earlier.declared_in.is_run_again_by(self.declared_in)

    @cached_property
    def key(self) -> str:
        """What this declaration adds to the key of each call of it."""
        return self.key_with(self.contract.material)

    def key_with(self, types: object) -> str:
        """Return the key that it would have with other types."""
        return digest(types, self._stated())

    @cached_property
    def match(self) -> str:
        """Like `key`, without its types."""
        return digest(self._stated())

    def annotate(self, annotations: Mapping[str, object]) -> Self:
        """Return a copy with these annotations beside its own. Its calls have the same keys."""
        annotated = copy.copy(self)
        annotated.annotations = MappingProxyType({**self.annotations, **annotations})
        return annotated

    def reaches(self) -> Iterator["Declaration[..., Any]"]:
        """Yield the declarations that this one's code names, itself or through the author's helpers."""
        for function in own_functions(self.code, self.package):
            yield from (value for value in reached_by(function) if isinstance(value, Declaration))

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"

    def _stated(self) -> object:
        return material_of(
            [self.name, self.version, self.pool, self.effects, *self._more_identity()], class_name
        )

    def _more_identity(self) -> list[object]:
        """Return what a subclass adds to the key."""
        return []


def own_functions(code: Callable[..., Any] | None, home: str) -> list[FunctionType]:
    """Return the function of some code and the author's helpers that it reaches, but no library's."""
    found: dict[FunctionType, None] = {}
    pending: list[object] = [code, code and plain_function(code)]
    kind = type(getattr(code, "__self__", code))
    while pending:
        value = pending.pop()
        if isinstance(value, _WRAPPERS) and value not in found:
            pending.append(getattr(value, "__wrapped__", None))
        if isinstance(value, FunctionType) and value not in found and not is_library(value, home):
            found[value] = None
            pending += reached_by(value)
            if kind is not FunctionType:
                pending += (inspect.getattr_static(kind, name, None) for name in value.__code__.co_names)
    return list(found)


def contract_of(name: str | None, function: Callable[..., Any]) -> Contract:
    """Read the contract of a function that is being decorated."""
    if not callable(function) or isinstance(function, Declaration):
        raise DeclarationError(f"expected a plain function, not {function!r}: give options by name")
    named = function
    while isinstance(named, partial):
        named = named.func
    own_name = getattr(named, "__name__", "<lambda>")
    if name is None and own_name == "<lambda>":
        raise DeclarationError("this function has no name of its own: give it one with name=")
    if is_method(function):
        raise DeclarationError(f"{own_name} is a method: declare it bound, as in `service.{own_name}`")
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("flowkit."):
        frame = frame.f_back
    contract = Contract.of_function(own_name if name is None else name, function, frame.f_locals)
    contract.is_named_after_function = name is None
    return contract


def checked_name(name: str, what: str) -> str:
    if fault := name_fault(name, what):
        raise DeclarationError(fault)
    return name


def checked_capabilities(patterns: Sequence[str] | None, owner: str) -> tuple[str, ...] | None:
    """Refuse a mistyped pattern, which would silently grant nothing."""
    if patterns is None:
        return None
    if isinstance(patterns, str):
        raise DeclarationError(f"the capabilities of {owner} must be a list of patterns, not one string")
    listed = tuple(patterns)
    if fault := next(filter(None, map(pattern_fault, listed)), None):
        raise DeclarationError(f"the capabilities of {owner}: {fault}")
    return listed


def checked_duration(duration: Duration | None, what: str) -> int | None:
    """Return in milliseconds a length of time that may be left out."""
    return None if duration is None else checked_milliseconds(duration, what)
