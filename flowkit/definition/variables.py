"""The context variables that are stored with a run, and come back on any worker."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec

from flowkit.errors import DeclarationError, InvalidValue
from flowkit.values.differences import describe_loss, is_same
from flowkit.values.encoding import cannot_store
from flowkit.values.masking import refuse_secret
from flowkit.values.tagged import from_data, to_data
from journal import Unstorable
from journal.common.names import name_fault
from journal.core.sizes import SizeLimit, check_size

MAX_VARIABLE_BYTES = 1 << 16
_LIMIT = SizeLimit(MAX_VARIABLE_BYTES, "propagate an id, and look the rest up in a step")

StoredVariables: TypeAlias = Mapping[str, msgspec.Raw]
"""The JSON of each propagated variable that was set, by name."""


@dataclass(frozen=True)
class Incidental:
    """Marks a variable in `propagate=` that no result depends on, such as a request id.

    Callers that differ only in it may join one run, and share cached results.
    """

    variable: ContextVar[Any]


class Propagation:
    """The variables that one engine was given. The journal knows them by their names."""

    def __init__(self, given: Iterable[ContextVar[Any] | Incidental] = ()) -> None:
        self._variables: dict[str, ContextVar[Any]] = {}
        self._incidental: set[str] = set()
        for each in given:
            variable = each.variable if isinstance(each, Incidental) else each
            if not isinstance(variable, ContextVar):
                raise DeclarationError(f"Incidental takes a ContextVar, not a {type(variable).__name__}")
            if fault := name_fault(variable.name, "the name of a variable in propagate="):
                raise DeclarationError(fault)
            if self._variables.setdefault(variable.name, variable) is not variable:
                raise DeclarationError(
                    f"propagate= has two variables named {variable.name!r}, and a run stores them by name: "
                    "rename one"
                )
            if isinstance(each, Incidental):
                self._incidental.add(variable.name)

    def store(
        self, context: Context, *, recorded: Callable[[], Iterable[msgspec.Raw]] = tuple
    ) -> dict[str, msgspec.Raw]:
        """Return the variables that are set in a context, or raise `InvalidValue`.

        A secret that is in the `recorded` values already is let through.
        """
        stored = {}
        for name, variable in self._variables.items():
            if variable in context:
                what = f"the context variable {name!r}"
                stored[name] = msgspec.Raw(data := _encode(context[variable], what))
                refuse_secret(data, what, recorded=recorded())
        return stored

    def restore(self, stored: StoredVariables, others: Context | None = None) -> Context:
        """Return a new context with a run's variables, and those of `others` that are not propagated.

        Raises `InvalidValue` if one cannot be given back, since it must never fall to its default.
        """
        if not (self._variables or stored):
            return Context() if others is None else others.copy()
        context = Context()
        for variable, value in (others or {}).items():
            if self._variables.get(variable.name) is not variable:
                context.run(variable.set, value)
        for name, data in stored.items():
            if name not in self._variables:
                raise InvalidValue(
                    f"the run has the context variable {name!r}, which this worker does not know: "
                    "give it to the engine in `propagate=[...]`"
                )
            context.run(self._variables[name].set, _decode(data, name))
        return context

    def restore_known(self, stored: StoredVariables) -> Context:
        """Like `restore`, but skip what cannot be restored. Observers are told of such runs too."""
        context = Context()
        for name in stored.keys() & self._variables.keys():
            with suppress(InvalidValue):
                context.run(self._variables[name].set, _decode(stored[name], name))
        return context

    def current(self) -> dict[ContextVar[Any], object]:
        """Return the variables that are set here, with their values."""
        context = copy_context()
        return {variable: context[variable] for variable in self._variables.values() if variable in context}

    def significant(self, stored: StoredVariables) -> dict[str, str]:
        """Return the JSON of the variables that a result may depend on, in the order of their names."""
        return {name: _sorted_json(stored[name]) for name in sorted(stored.keys() - self._incidental)}

    def significant_in(self, context: Context) -> dict[str, str]:
        """Like `significant`, for the variables that are set in a context."""
        return {
            name: _sorted_json(_encode(context[variable], f"the context variable {name!r}"))
            for name, variable in sorted(self._variables.items())
            if variable in context and name not in self._incidental
        }


def first_difference(significant: Mapping[str, str], stored: StoredVariables) -> str | None:
    """Return the name of a caller's variable that a run has with another value, or does not have."""
    return next(
        (
            name
            for name, text in significant.items()
            if name not in stored or _sorted_json(stored[name]) != text
        ),
        None,
    )


def _encode(value: object, what: str) -> bytes:
    """A variable has no annotation at run time, so its value is stored with the names of its classes."""
    try:
        check_size(value, _LIMIT)
        data = msgspec.json.encode(to_data(value, "$"))
        if len(data) > _LIMIT.most:
            raise InvalidValue(f"{what} {_LIMIT.excess(len(data))}")
        if not is_same(value, copy := from_data(msgspec.json.decode(data), "$")):
            raise Unstorable(describe_loss(value, copy))
    except (Unstorable, RecursionError, msgspec.MsgspecError) as error:
        raise cannot_store(error, what) from None
    return data


def _decode(data: msgspec.Raw, name: str) -> object:
    try:
        return from_data(msgspec.json.decode(data), "$")
    except (Unstorable, msgspec.MsgspecError) as error:
        raise InvalidValue(f"the run's context variable {name!r} cannot be read: {error}") from None


def _sorted_json(data: bytes | msgspec.Raw) -> str:
    return msgspec.json.encode(msgspec.json.decode(data), order="sorted").decode()
