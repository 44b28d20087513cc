"""Letting a web route return what the engine shows of its runs."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import msgspec


class JsonView:
    """`dict(view)` is plain JSON data, and that is also what FastAPI and pydantic make of a view.

    FastAPI calls `dict` if the route has no annotation. Otherwise pydantic asks the annotated class for
    a schema, or for what is annotated as `Any` or `dict`, asks the object for its serializer.
    """

    __slots__ = ()

    json_fields: ClassVar[tuple[str, ...]] = ()
    """The attributes that are shown, unless that is all of a struct's fields."""

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, _plain(getattr(self, name))) for name in self._shown())

    @classmethod
    def _shown(cls) -> tuple[str, ...]:
        return cls.json_fields or getattr(cls, "__struct_fields__", ())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        from pydantic_core import core_schema  # Only pydantic calls this.

        as_dict = core_schema.plain_serializer_function_ser_schema(dict)
        return core_schema.is_instance_schema(cls, serialization=as_dict)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, object]:
        return {"title": cls.__name__, "type": "object", "properties": {name: {} for name in cls._shown()}}

    @property
    def __pydantic_serializer__(self) -> object:
        from pydantic_core import SchemaSerializer

        return SchemaSerializer(self.__get_pydantic_core_schema__())


def _plain(value: object) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, JsonView):
        return dict(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(each) for key, each in value.items()}
    # Through JSON text, so that NaN becomes null.
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_known_form))


def _known_form(value: Any) -> object:
    """Convert an error, a model, an array or a table. Anything else is shown as its text."""
    if isinstance(value, BaseException):
        return {"name": type(value).__name__, "message": str(value)}
    if hasattr(type(value), "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=True))
    if hasattr(type(value), "reset_index"):  # It is pandas's, and its index may be what tells the rows apart.
        is_numbered = type(value.index).__name__ == "RangeIndex" and value.index.name is None
        table = value if is_numbered else value.reset_index(allow_duplicates=True)
        return _plain(table.to_dict("records") if table.ndim == 2 else table.tolist())
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    for method in ("tolist", "to_pylist", "to_dicts", "isoformat"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    return str(value)
