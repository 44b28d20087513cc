"""Finding the user's code: `app.py:digest`, `shop.flows:refund`, a module, or an engine factory."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from flowkit.cli.arguments import json_of
from flowkit.cli.invocation import Invocation
from flowkit.definition.declaration import Declaration
from flowkit.definition.nodes import Call
from flowkit.engine.engine import Engine
from flowkit.engine.registry import Registry
from flowkit.engine.settings import Settings
from flowkit.errors import FlowError, InvalidValue, Refused
from flowkit.runs.changes import join_names
from journal import JournalError
from journal.cli.commands import import_source
from journal.core.sizes import MAX_DEPTH
from projections.flows.events import RunStarted

_Declaration = Declaration[..., Any]


def call_of(target: str, given: str | None, started: RunStarted | None = None) -> Call[Any]:
    """Return the call of the one flow or action that a target names, on `--input` or as it was `started`."""
    found = _load(target)
    if not isinstance(found, Declaration):
        names = join_names([f"{target}:{name}" for name in _declared_in(found)], 10)
        raise _invalid(f"{target} is not one flow or action: name one, as in {names or 'app.py:digest'}")
    contract = found.contract
    depth = MAX_DEPTH + 1  # The object that names the arguments is a level.
    what, data = "--input", b"{}" if given is None else json_of(given, "--input", depth)
    if started and started.flow == found.name:
        what, data = "the run's recorded input", bytes(started.input)
    try:
        arguments = contract.decode(data, is_recorded=False)
    except InvalidValue as error:
        message = f"{what}: {error}"
        if given is None and not started:
            message = f"{error}: give the arguments as JSON, with --input '{{\"NAME\": VALUE}}'"
        raise Refused("invalid_input", message) from None
    plan: Any = found
    node: Call[Any] = contract.invoke(plan, contract.fresh(arguments))
    return node


def declarations_of(targets: Sequence[str]) -> list[_Declaration]:
    """Return what some targets declare, without opening any journal on their behalf."""
    return _declared_by(targets)[0]


def targets_within(targets: Sequence[str]) -> dict[_Declaration, str | None]:
    """Return what some targets declare, each with the target that names it alone, if there is one."""
    named: dict[_Declaration, str | None] = {}
    for target in targets:
        loaded = _load(target)
        if isinstance(loaded, Declaration):
            named[loaded] = target
        elif members := _declared_in(loaded):
            named |= {each: f"{target}:{name}" for name, each in members.items() if not named.get(each)}
        else:
            named = dict.fromkeys(declarations_of([target])) | named
    return named


def code_of(targets: Sequence[str]) -> tuple[Registry, Settings]:
    """Like `declarations_of`, with the implementations and the resources of a target that gives an engine."""
    declarations, engine = _declared_by(targets)
    if engine is None:
        engine = Engine(":memory:", worker=False)
        engine.close()
    engine.registry.on_change = lambda: None  # It may be closed, and must take up no work.
    engine.registry.learn(declarations)
    return engine.registry, engine.embedded.settings


def _declared_by(targets: Sequence[str]) -> tuple[list[_Declaration], Engine | None]:
    found: list[_Declaration] = []
    engine = None
    for target in targets:
        loaded = _load(target)
        if isinstance(loaded, Engine):
            found += (engine := loaded).registry.runnable()
        elif not _is_engine_factory(loaded):
            found += _declarations(target, loaded)
        elif _takes_journal(loaded):
            engine = _call_engine_factory(target, loaded, [":memory:"], {})
            found += engine.registry.runnable()
            engine.close()
        else:
            raise _invalid(
                f"{target} would open its own journal: let it take one as a parameter, or name a file"
            )
    return found, engine


def pools_of(given: Sequence[str]) -> dict[str, int | None]:
    """Return each pool that `--pool` names, with its limit if it is given one."""
    pools: dict[str, int | None] = {}
    for text in given:
        name, equals, most = text.rpartition("=")
        if not equals:
            pools.setdefault(text, None)
        elif name and re.fullmatch("[1-9][0-9]{0,14}", most):
            pools[name] = int(most)
        else:
            raise Refused(
                "usage", f"--pool takes a name, or one with a limit from 1 as in cpu=2, not {text!r:.80}"
            )
    return pools


def engine_of(
    invocation: Invocation,
    targets: Sequence[str],
    options: Mapping[str, Any],
    flows: Sequence[_Declaration] = (),
) -> Engine:
    """Return an engine for all that some targets declare. One of them may be the engine, or make it."""
    loaded = {target: _load(target) for target in targets}
    makers = [
        target for target, found in loaded.items() if isinstance(found, Engine) or _is_engine_factory(found)
    ]
    if len(makers) > 1:
        raise _invalid(f"{' and '.join(makers)} each give an engine: name just one")
    others = [
        each for target in loaded if target not in makers for each in _declarations(target, loaded[target])
    ]
    engine = (
        _engine_from_target(invocation, makers[0], loaded[makers[0]], options)
        if makers
        else Engine(invocation.location, **options)
    )
    try:
        engine.registry.learn([*flows, *others])
    except BaseException:
        engine.close()
        raise
    invocation.name_in_suggestions(engine.journal)
    return engine


@contextmanager
def refusing_user_errors(failure: str) -> Iterator[None]:
    """Turn whatever the user's code raises into one line that says where."""
    try:
        yield
    except (FlowError, JournalError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = (str(Path(__file__).parents[1]), str(Path(inspect.__file__).parent), "<")
        places = [
            f" at {each.filename}:{each.lineno}" for each in frames if not each.filename.startswith(ours)
        ]
        raise _invalid(f"{failure}: {type(error).__name__}: {error}{''.join(places[-1:])}") from error


def _load(target: str) -> Any:
    source, colon, name = target.rpartition(":")
    if not colon or target.endswith(".py"):
        source, name = target, ""
    if source.endswith(".py") and not Path(source).is_file():
        raise _invalid(f"there is no file {source}: a target is like app.py:digest or shop.flows:refund")
    with refusing_user_errors(f"{source} cannot be imported"):
        module = import_source(source)
    try:
        return reduce(getattr, name.split("."), module) if name else module
    except AttributeError:
        declared = join_names(list(_declared_in(module)), 10) or "no flow or action"
        raise _invalid(f"{source} has nothing named {name!r}: it declares {declared}") from None


def _declared_in(module: object) -> dict[str, _Declaration]:
    members = vars(module) if isinstance(module, ModuleType) else {}
    return {
        name: each for name, each in members.items() if isinstance(each, Declaration) and not each.built_in
    }


def _declarations(target: str, loaded: object) -> list[_Declaration]:
    found = [loaded] if isinstance(loaded, Declaration) else list(_declared_in(loaded).values())
    if not found:
        raise _invalid(
            f"{target} holds no flow or action: name one, its file, or a function that returns an Engine"
        )
    return found


def _is_engine_factory(loaded: object) -> bool:
    return callable(loaded) and not isinstance(loaded, Declaration | type)


def _takes_journal(maker: Callable[..., object]) -> bool:
    parameters = inspect.signature(maker).parameters.values()
    return any(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters)


def _engine_from_target(
    invocation: Invocation, target: str, loaded: Any, options: Mapping[str, Any]
) -> Engine:
    maker = (lambda: loaded) if isinstance(loaded, Engine) else loaded
    if _takes_journal(maker):
        first = next(iter(inspect.signature(maker).parameters.values()))
        uses_default = first.default is not first.empty and not invocation.names_journal
        return _call_engine_factory(target, maker, [] if uses_default else [invocation.location], options)
    if invocation.journal_option is not None:
        raise _invalid(
            f"{target} opens its own journal: leave out --journal, or name a function that takes one"
        )
    return _call_engine_factory(target, maker, [], options)


def _call_engine_factory(
    target: str, maker: Callable[..., object], journal: list[str], options: Mapping[str, Any]
) -> Engine:
    try:
        inspect.signature(maker).bind(*journal, **options)
    except TypeError as error:
        raise _invalid(
            f"{target} cannot be called ({error}): write it as `def make(journal, **options)`, "
            "and pass both on to Engine"
        ) from None
    with refusing_user_errors(f"{target} failed"):
        engine = maker(*journal, **options)
    if not isinstance(engine, Engine):
        raise _invalid(
            f"{target} returned {type(engine).__name__}, not an Engine: is a @flow or @action missing?"
        )
    return engine


def _invalid(message: str) -> Refused:
    return Refused("invalid_target", message)
