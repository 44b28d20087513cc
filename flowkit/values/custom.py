"""How an author says that a type of their own is stored."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_origin


@dataclass(frozen=True, kw_only=True)
class Codec:
    """Stores the `T` of `Annotated[T, Codec(...)]`. `encode` gives plain data, and `decode` takes it back."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, _: object) -> object:
        """Let pydantic use it too, since pydantic writes the JSON of a model's fields."""
        schemas = sys.modules["pydantic_core"].core_schema
        return schemas.json_or_python_schema(
            json_schema=schemas.no_info_after_validator_function(self.decode, schemas.any_schema()),
            python_schema=schemas.is_instance_schema(get_origin(source) or source),
            serialization=schemas.plain_serializer_function_ser_schema(
                lambda value: self.encode(value), when_used="json"
            ),
        )
