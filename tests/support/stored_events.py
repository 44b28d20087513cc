"""The stored fields of every event that the product writes, in the notation of docs/reference/format.md."""

from importlib import import_module

import msgspec
from msgspec import inspect as types

from journal import Event
from tests.support.sources import sources

_SCALARS = {
    types.AnyType: "json",
    types.BoolType: "bool",
    types.FloatType: "float",
    types.IntType: "int",
    types.NoneType: "null",
    types.RawType: "json",
    types.StrType: "text",
}


def described():
    """Return the fields of each event by its tag, and of each record that they hold by its name."""
    found = {}

    def fields_of(struct):
        return ", ".join(map(field_of, struct.fields))

    def field_of(field):
        text = f"{field.encode_name}: {name_of(field.type)}"
        if field.required:
            return text
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        return (
            f"{text} = {'absent' if default is msgspec.NODEFAULT else msgspec.json.encode(default).decode()}"
        )

    def name_of(kind):
        match kind:
            case types.StructType(cls=record):
                if record.__name__ not in found:
                    found[record.__name__] = ""  # A record may hold itself.
                    found[record.__name__] = ("[{}]" if kind.array_like else "{}").format(fields_of(kind))
                return record.__name__
            case types.ListType() | types.VarTupleType():
                return f"list[{name_of(kind.item_type)}]"
            case types.TupleType():
                return f"[{', '.join(map(name_of, kind.item_types))}]"
            case types.DictType():
                return f"map[{name_of(kind.value_type)}]"
            case types.UnionType():
                return " or ".join(map(name_of, kind.types))
            case types.LiteralType():
                return " or ".join(f'"{value}"' for value in sorted(kind.values))
            case types.EnumType():
                return " or ".join(f'"{member.value}"' for member in kind.cls)
        return _SCALARS[type(kind)]

    for event in _events():
        shape = "" if event.__shape__ == 1 else f" (shape {event.__shape__})"
        found[event.__tag__ + shape] = fields_of(types.type_info(event)) or "none"
    return found


def _events():
    for module, source in sources():
        for value in vars(import_module(module)).values() if "tag=" in source else ():
            if isinstance(value, type) and issubclass(value, Event) and value.__tag__:
                yield value
