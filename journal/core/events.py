"""Event classes, their stored names, and the upcasters that keep old shapes readable."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import msgspec

from journal.core.codec import Codec, check_text
from journal.core.sizes import SizeLimit
from journal.errors import BadDefinition, TooNew, Unreadable

Upcaster: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

EVENT_LIMIT = SizeLimit(256 << 20, "split it into several events, or keep the data in a file")


class _EventMeta(msgspec.StructMeta):
    # The tag has a column of its own, so it is kept from msgspec, which would repeat it in the JSON.
    def __new__(
        cls,
        name: str,
        bases: tuple[type, ...],
        namespace: dict[str, Any],
        /,
        *,
        tag: str = "",
        shape: int = 1,
        **options: Any,
    ) -> "_EventMeta":
        check_text(tag, "the tag")
        if shape < 1:
            raise BadDefinition(f"the shape of {name} is {shape}: shapes count from 1")
        namespace.update(__tag__=tag, __shape__=shape, __upcasters__={})
        return super().__new__(cls, name, bases, namespace, **{"frozen": True, **options})


class Event(msgspec.Struct, metaclass=_EventMeta):
    """An event. Subclass it with `tag="stored.name"`, and `shape=N` once its fields have changed.

    The tag is all that is stored of the class, so the class may be renamed or moved.
    """

    __tag__: ClassVar[str]
    __shape__: ClassVar[int]
    __upcasters__: ClassVar[dict[int, Upcaster]]
    __size_limit__: ClassVar[SizeLimit | None] = EVENT_LIMIT

    @classmethod
    def upcast(cls, *, from_shape: int) -> Callable[[Upcaster], Upcaster]:
        """Register a function that turns the JSON object of one shape into that of the next."""
        if not 1 <= from_shape < cls.__shape__:
            raise BadDefinition(
                f"{cls.__name__} has shape {cls.__shape__}, so nothing upcasts from shape {from_shape}: "
                f"declare the class with shape={from_shape + 1}"
            )

        def register(upcaster: Upcaster) -> Upcaster:
            cls.__upcasters__[from_shape] = upcaster
            return upcaster

        return register


class UnknownEvent(Event):
    """An event whose class this process was not given."""

    shape: int
    data: Any


class EventTypes:
    """The event classes that one journal knows, by tag."""

    def __init__(self) -> None:
        self._classes: dict[str, type[Event]] = {}
        self._codecs: dict[type[Event], Codec[Event]] = {}
        self._readers: dict[str, tuple[type[Event], int, Callable[[str | bytes], Event]]] = {}
        """By tag, all that decoding needs: the class, its shape and its decoder."""

    def add(self, classes: Iterable[type[Event]]) -> None:
        """Register event classes, and refuse two with one tag."""
        for kind in classes:
            if not kind.__tag__:
                raise BadDefinition(
                    f'{kind.__name__} has no stored name: write `class {kind.__name__}(Event, tag="...")`'
                )
            known = self._classes.setdefault(kind.__tag__, kind)
            if known is not kind:
                raise BadDefinition(
                    f"two classes, {known.__name__} and {kind.__name__}, have the tag {kind.__tag__!r}: "
                    "change one, or open the journal again if the class was redefined"
                )

    def codec(self, kind: type[Event]) -> Codec[Event]:
        """Return the codec of an event class, and register the class if it is new."""
        # Built on first use: a short command touches few of the types that its projections handle.
        try:
            return self._codecs[kind]
        except KeyError:
            if not issubclass(kind, Event):
                raise BadDefinition(f"{kind.__name__} is not an event: subclass journal.Event") from None
            self.add([kind])
            return self._codecs.setdefault(kind, Codec(kind, kind.__size_limit__))

    def decode(self, position: int, tag: str, shape: int, data: str) -> Event:
        """Return a stored event in its newest shape."""
        reader = self._readers.get(tag)
        if reader is None:
            if (kind := self._classes.get(tag)) is None:
                return UnknownEvent(shape, msgspec.json.decode(data))
            reader = self._readers[tag] = kind, kind.__shape__, self.codec(kind).decode
        kind, newest, decode = reader
        try:
            return decode(data if shape == newest else _upcast(kind, position, shape, data))
        except msgspec.ValidationError as error:
            raise Unreadable(
                f"{tag} at position {position} does not fit {kind.__name__} ({error}): "
                "when an event's fields change, raise its shape and add an upcaster"
            ) from None


def _upcast(kind: type[Event], position: int, stored_shape: int, data: str) -> bytes:
    where = f"{kind.__tag__} at position {position} has shape {stored_shape}"
    if stored_shape > kind.__shape__:
        raise TooNew(f"{where}, and this code knows only up to {kind.__shape__}: upgrade it")
    fields = msgspec.json.decode(data)
    for shape in range(stored_shape, kind.__shape__):
        upcaster = kind.__upcasters__.get(shape)
        if upcaster is None:
            raise Unreadable(
                f"{where}, and nothing upcasts shape {shape} to {shape + 1}: "
                f"add `@{kind.__name__}.upcast(from_shape={shape})`"
            )
        try:
            fields = upcaster(fields)
        except Exception as error:
            raise Unreadable(f"{where}, and the upcaster from shape {shape} raised {error!r}") from error
    return msgspec.json.encode(fields)
