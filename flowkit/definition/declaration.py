"""What actions and flows have in common: a name, a contract, and the authority that they ask for."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from types import FunctionType, MappingProxyType
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar

from flowkit.authority.capabilities import pattern_fault
from flowkit.authority.effects import Effects
from flowkit.definition import sources
from flowkit.definition.callbacks import is_library, reached_by
from flowkit.definition.contract import Contract
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.errors import DeclarationError
from flowkit.sites import Site, caller_site
from journal import Duration
from journal.common.durations import checked_milliseconds
from journal.common.names import name_fault

P = ParamSpec("P")
T = TypeVar("T")


class CommonOptions(TypedDict, total=False):
    """The options that actions and flows share."""

    version: str | int
    """Part of every key. Change it when the code's meaning changes and old results must not be reused."""
    description: str
    capabilities: Sequence[str]
    """Narrows what the guarded services allow beneath this declaration. Left out, it inherits."""
    effects: Effects
    pool: str
    """Only workers of this pool run it."""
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
        self.description = options.get("description") or (fn and inspect.getdoc(fn)) or ""
        self.capabilities = checked_capabilities(options.get("capabilities"), self.name)
        self.effects = options.get("effects")
        if not isinstance(self.effects, Effects | None):
            raise DeclarationError(f"the effects of {self.name} must be an Effects(...): {self.effects!r}")
        self.pool = checked_name(options["pool"], "a pool") if "pool" in options else ""
        self.annotations = MappingProxyType(dict(options.get("annotations", {})))
        self.site: Site | None = (
            options["declared_from"].site if "declared_from" in options else caller_site()
        )
        self.package = (getattr(fn, "__module__", None) or "").partition(".")[0]
        self.origin = (getattr(fn, "__module__", None), getattr(fn, "__qualname__", self.name))
        """Two declarations with one origin are the same one, defined again."""
        self.__doc__ = self.description
        contract.check_now_if_possible()
        for function in self._own_functions():
            sources.remember(function)

    @cached_property
    def key(self) -> str:
        """What this declaration adds to the key of each call of it."""
        stated = [self.name, self.version, self.pool, self.effects, *self._more_identity()]
        return digest(self.contract.material, material_of(stated, class_name))

    def annotate(self, annotations: Mapping[str, object]) -> Self:
        """Return a copy with these annotations beside its own. Its calls have the same keys."""
        annotated = copy.copy(self)
        annotated.annotations = MappingProxyType({**self.annotations, **annotations})
        return annotated

    def reaches(self) -> Iterator["Declaration[..., Any]"]:
        """Yield the declarations that this one's code names, itself or through the author's helpers."""
        for function in self._own_functions():
            yield from (value for value in reached_by(function) if isinstance(value, Declaration))

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"

    def _more_identity(self) -> list[object]:
        """Return what a subclass adds to the key."""
        return []

    def _own_functions(self) -> list[FunctionType]:
        """Return the declared function and the author's helpers that it reaches, but no library's."""
        found: dict[FunctionType, None] = {}
        pending: list[object] = [self.code and inspect.unwrap(self.code)]
        while pending:
            value = pending.pop()
            if isinstance(value, FunctionType) and value not in found and not is_library(value, self.package):
                found[value] = None
                pending += reached_by(value)
        return list(found)


def contract_of(name: str | None, function: Callable[..., Any]) -> Contract:
    """Read the contract of a function that is being decorated."""
    if not callable(function) or isinstance(function, Declaration):
        raise DeclarationError(f"expected a plain function, not {function!r}: give options by name")
    name = name if name is not None else getattr(function, "__name__", "<lambda>")
    if name == "<lambda>":
        raise DeclarationError("this function has no name of its own: give it one with name=")
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("flowkit."):
        frame = frame.f_back
    contract = Contract.of_function(name, function, frame.f_locals)
    if next(iter(contract.signature.parameters), None) in ("self", "cls"):
        raise DeclarationError(
            f"{name} is a method, and its object cannot be stored: "
            "use a plain function, and give live objects to Engine(resources=[...])"
        )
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
