"""What every shape has in common: its two methods, and errors that name the part at fault."""

from typing import Any, Protocol

from journal import Unstorable


class Shape(Protocol):
    def to_data(self, value: Any, path: str) -> object: ...
    def from_data(self, data: Any, path: str) -> Any: ...


def expect_type(value: object, kinds: type | tuple[type, ...], path: str) -> None:
    if not isinstance(value, kinds):
        wanted = kinds[0] if isinstance(kinds, tuple) else kinds
        raise Unstorable(f"Expected `{wanted.__name__}`, got `{type(value).__name__}` - at `{path}`")


def at_path(error: Exception, path: str) -> Unstorable:
    """Return an error whose message names the place, within the whole value, of the part at fault."""
    text = str(error)
    return Unstorable(text.replace("`$", f"`{path}") if "`$" in text else f"{text} - at `{path}`")
