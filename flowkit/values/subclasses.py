"""What a `Counter`, a named tuple or any other subclass adds to the dict, list or tuple that is declared."""

import builtins
import collections
from collections import OrderedDict, defaultdict
from functools import partial
from types import FunctionType
from typing import Any

from flowkit.values.classes import find_class, name_of
from flowkit.values.copies import copy_of
from journal import Unstorable

_CONTAINERS = (dict, list, tuple)


def is_subclassed(value: object) -> bool:
    kind = type(value)
    return isinstance(value, _CONTAINERS) and kind not in _CONTAINERS and not stands_for_plain(kind)


def stands_for_plain(kind: type) -> bool:
    """Whether it is one of flowkit's own, which adds nothing that its user would miss."""
    return "__flowkit_plain__" in vars(kind)


def base_of(value: object) -> Any:
    return next(base for base in _CONTAINERS if isinstance(value, base))


def subclass_fault(name: str, base: type) -> str:
    """Say why a record of a subclass is not read as its base."""
    return (
        f"the {name} that was sent would be read as its base {base.__name__}: "
        f"declare `{name} | {base.__name__}`, or send the base"
    )


def traits_of(value: Any) -> dict[str, Any]:
    """Return a container's class, attributes and default factory: everything but its items."""
    traits: dict[str, Any] = {"class": name_of(type(value))}
    if (attributes := attributes_of_container(value)) != {}:
        traits["attributes"] = attributes
    if isinstance(value, defaultdict) and (factory := value.default_factory) is not None:
        traits |= _traits_of_factory(factory)
    return traits


def with_traits(traits: dict[str, Any], plain: Any) -> Any:
    """Make a container of its traits and its items."""
    made = _made(_loaded(traits["class"], base_of(plain)), traits.get("attributes", {}), plain)
    if isinstance(made, defaultdict) and "factory" in traits:
        made.default_factory = _loaded(traits["factory"], object)
    elif isinstance(made, defaultdict) and "default" in traits:
        made.default_factory = partial(copy_of, traits["default"])
    return made


def with_items(value: Any, plain: Any) -> Any:
    """Return a container like `value`, with the items of a plain one."""
    if type(value) in _CONTAINERS:
        return plain
    made = _made(type(value), attributes_of_container(value), plain)
    if isinstance(value, defaultdict):
        made.default_factory = value.default_factory
    return made


def attributes_of_container(value: object) -> dict[str, object] | None:
    """Return a container's attributes, or `None` for a dict whose keys are its attributes."""
    if getattr(value, "__dict__", None) is value:
        return None
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return {**(attributes or {}), **slots}


def _made(kind: Any, attributes: dict[str, object] | None, plain: Any) -> Any:
    """Make an instance of a container's subclass without its constructor, which may take anything."""
    base = base_of(plain)
    try:
        made = tuple.__new__(kind, plain) if base is tuple else base.__new__(kind)
        if isinstance(made, OrderedDict):
            for key, item in plain.items():
                OrderedDict.__setitem__(made, key, item)
        elif base is not tuple:
            base.__init__(made, plain)
        for name, part in ({"__dict__": made} if attributes is None else attributes).items():
            object.__setattr__(made, name, part)
    except (AttributeError, TypeError) as error:
        raise Unstorable(f"a {kind.__name__} cannot be made again: {error}") from None
    return made


def _traits_of_factory(factory: Any) -> dict[str, object]:
    if isinstance(factory, type):
        return {"factory": name_of(factory)}
    if _is_constant(factory):
        return {"default": factory()}
    raise Unstorable("the factory of a defaultdict has no stored form")


def _is_constant(factory: Any) -> bool:
    """Whether a function can use nothing but literals and the classes of Python's own containers."""
    if isinstance(factory, partial):
        return factory.func is copy_of or (
            factory.func is defaultdict and all(map(_is_plain_class, factory.args))
        )
    if not isinstance(factory, FunctionType) or factory.__closure__ or factory.__code__.co_varnames:
        return False
    names = {**vars(builtins), **vars(collections), **factory.__globals__}
    return all(
        _is_plain_class(names.get(name)) or names.get(name) is collections
        for name in factory.__code__.co_names
    )


def _is_plain_class(kind: object) -> bool:
    return isinstance(kind, type) and kind.__module__ in ("builtins", "collections", "decimal")


def _loaded(name: str, base: type[object]) -> Any:
    if (kind := find_class(name, base)) is None:
        raise Unstorable(f"the class {name} is not loaded: import it")
    return kind
