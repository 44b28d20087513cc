"""Exceptions into the journal and back, without pickle.

Reading a journal never imports a module or calls a class's own constructor. A class is used only if
the process has already loaded it; otherwise its nearest loaded base stands in.
"""

import sys
import threading
import traceback
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import msgspec

from flowkit.errors import Defect, InvalidValue
from flowkit.fault import DECLARED, Fault
from flowkit.values import tagged
from flowkit.values.classes import STAND_IN, find_class, name_of
from flowkit.values.differences import is_same
from flowkit.values.encoding import Encoding
from flowkit.values.error_classes import (
    ErrorClasses,
    attribute_types,
    find_error_class,
    lineage_of,
    preferring,
)
from flowkit.values.forms import forms_within
from flowkit.values.masking import masked, masked_json
from flowkit.values.ordered_sets import class_of
from flowkit.values.responses import recordable
from flowkit.values.shape_base import at_path, expect_type
from journal import Unstorable
from journal.core.sizes import SizeLimit, TooLarge, check_size
from projections.flows.events import ErrorRecord, Typed

MAX_CHAIN = 16
MAX_MEMBERS = 100
MAX_TEXT_CHARACTERS = 1 << 16
MAX_ATTRIBUTE_BYTES = 1 << 18

_ATTRIBUTE_LIMIT = SizeLimit(MAX_ATTRIBUTE_BYTES, "keep less in an error")
_MESSAGE_LIMIT = SizeLimit(64 << 20, "keep less in an error")
_RECORD = "__flowkit_record__"
_BY_ANNOTATION = "annotated"
"""The `kind` of an attribute that is stored as an action's argument of its declared type would be."""
_TAGGED = "tagged"
"""The `kind` of one that is stored with the names of the classes in it."""
_enclosing: ContextVar[frozenset[int]] = ContextVar("flowkit_errors_being_recorded", default=frozenset())
"""An attribute may lead back to its own error, as SQLAlchemy's `orig` can. Such a link is left out."""


class ErrorShape:
    """How an exception is stored when it is an argument or a result, or a part of one."""

    def __init__(self, annotation: Any = Any) -> None:
        self._annotation = annotation

    @cached_property
    def _classes(self) -> ErrorClasses:
        named = (form.subject for form in forms_within(self._annotation) if form.kind == "error")
        return tuple(kind for kind in named if kind.__module__ != "builtins")

    def to_data(self, value: BaseException, path: str) -> object:
        expect_type(value, BaseException, path)
        if id(value) in _enclosing.get():
            raise Unstorable("it leads back to the error itself")
        # Like any value, it is kept as it is or refused. A mask would change the key of a call that takes it.
        return record_error(value, masking=False)

    def from_data(self, data: object, path: str) -> object:
        try:
            record = msgspec.json.decode(msgspec.json.encode(data), type=ErrorRecord)
            return preferring(self._classes, rebuild_error, record)
        except msgspec.ValidationError as error:
            raise at_path(error, path) from None


_ANY: Encoding[Any] = Encoding(Any, ErrorShape())


def record_error(
    error: BaseException,
    *,
    faults: Mapping[Any, Any] | None = None,
    raises: ErrorClasses | None = None,
    masking: bool = True,
) -> ErrorRecord:
    """Describe an exception as data, with secrets and the passwords in URLs masked.

    `raises` is that of the declaration which it is leaving. With none, it stays as declared as it was.
    """
    record = _Recorder(masking).record(error, depth=1)
    declared = vars(error).get(DECLARED, False) if raises is None else is_among(error, raises)
    kind = record.fault or Fault.of(error, faults).kind
    if kind == "bug" and declared:
        kind = "expected"
    elif kind == "expected" and not declared and (record.declared or vars(error).get(DECLARED)):
        kind = "bug"
    return msgspec.structs.replace(record, fault=kind, declared=declared)


def is_among(error: BaseException, raises: ErrorClasses) -> bool:
    """Return whether an error is one that a `raises=` declares."""
    return isinstance(error, raises) and not isinstance(error, Defect)


def rebuild_error(record: ErrorRecord, *, like: BaseException | None = None) -> Exception:
    """Make the exception that a record describes. `like` is the original, where it is still at hand."""
    args = tuple(_load(arg) for arg in record.args)
    members = [rebuild_error(member) for member in record.members]
    lineages = (record.lineage[at:] for at in range(len(record.lineage)))
    classes = (find_error_class(lineage, like, is_declared=record.declared) for lineage in lineages)
    for kind in (*(kind for kind in classes if kind and issubclass(kind, Exception)), Exception):
        with suppress(Exception):
            error = _instantiate(kind, record, args, members)
            with suppress(TypeError):  # Some classes cannot be subclassed.
                if _needs_stand_in(error, record):
                    error = _instantiate(_subclass_with_message(kind, record), record, args, members)
            break
    # Assigned through the base class, since the error's own may be frozen.
    for link, linked in (("__context__", record.context), ("__cause__", record.cause)):
        if linked is not None:
            BaseException.__setattr__(error, link, rebuild_error(linked, like=getattr(like, link, None)))
    if notes := _notes_of(record):
        BaseException.__setattr__(error, "__notes__", notes)
    vars(error).update({_RECORD: record, DECLARED: record.declared})
    return error


def can_be_rebuilt(kind: type[Exception]) -> bool:
    """Return whether a class's errors can be made without its constructor, which an extension may forbid."""
    try:
        if not (_is_validation_error(kind) or issubclass(kind, BaseExceptionGroup)):
            bare_error(kind, ())
    except TypeError:
        return False
    return True


def bare_error(kind: Any, args: tuple[Any, ...]) -> Exception:
    """Make an exception as its built-in base would, without calling a constructor of its own."""
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(kind, *args)
    with suppress(TypeError):
        builtin.__init__(error, *args)
    BaseException.__setattr__(error, "args", args)
    return error


class _Recorder:
    def __init__(self, masking: bool) -> None:
        self._masking = masking

    def record(self, error: BaseException, depth: int) -> ErrorRecord:
        token = _enclosing.set(_enclosing.get() | {id(error)})
        try:
            return self._record(error, depth)
        finally:
            _enclosing.reset(token)

    def _link(self, error: BaseException | None, depth: int) -> ErrorRecord | None:
        return None if error is None or id(error) in _enclosing.get() else self.record(error, depth)

    def _record(self, error: BaseException, depth: int) -> ErrorRecord:
        earlier: ErrorRecord | None = vars(error).get(_RECORD)
        if earlier is not None:  # It is passing through, and its traceback here is only the engine's.
            return _masked_record(earlier) if self._masking else earlier
        printable = _is_printable(error)
        attributes, dropped = self._attributes(error)
        members = error.exceptions[:MAX_MEMBERS] if isinstance(error, BaseExceptionGroup) else ()
        context = None if error.__suppress_context__ else error.__context__
        deeper = depth < MAX_CHAIN
        frames = traceback.format_tb(_without_engine_frames(error.__traceback__), -50)
        return ErrorRecord(
            lineage=lineage_of(type(error)),
            message=self._text(_message_of(error)) if printable else "(its message is too large to make)",
            args=tuple(
                self._argument(arg)
                for arg in (_arguments_of(error, self._masking) if printable else error.args)
            ),
            attributes=attributes,
            dropped=dropped,
            notes=tuple(self._text(str(note)) for note in getattr(error, "__notes__", ())),
            cause=self._link(error.__cause__, depth + 1) if deeper else None,
            context=self._link(context, depth + 1) if deeper else None,
            members=tuple(self.record(member, max(depth + 1, MAX_CHAIN - 2)) for member in members if deeper),
            traceback=self._text("".join(frames).rstrip()),
        )

    def _attributes(self, error: BaseException) -> tuple[dict[str, Typed], dict[str, str]]:
        attributes: dict[str, Typed] = {}
        dropped: dict[str, str] = {}
        kind: type = type(error)
        annotations = attribute_types(kind)
        for name, value in attributes_of(error):
            try:
                attributes[name] = self._store_plain_or_typed(
                    recordable(name, value), annotations.get(name, Any)
                )
            except InvalidValue as reason:
                dropped[name] = self._text(str(reason))
        return attributes, dropped

    def _argument(self, value: object) -> Typed:
        try:
            return self._store_plain_or_typed(value, Any)
        except InvalidValue:
            return self._store(f"<{type(value).__name__}>")

    def _store_plain_or_typed(self, value: object, annotation: Any) -> Typed:
        """Store plain JSON if that is enough. A list of records, say, needs to be stored with types."""
        try:
            return self._store(value)
        except InvalidValue:
            if self._masking:  # Otherwise the error is an argument, and must keep the digest that it has had.
                with suppress(Exception):
                    stored = _with_types(value, annotation)
                    data, shown = bytes(stored.data), repr(value)
                    if masked(shown) == shown and masked_json(data) == data:
                        return stored
            raise

    def _store(self, value: object) -> Typed:
        kind = class_of(value)
        if kind is str:
            return Typed(msgspec.Raw(msgspec.json.encode(self._text(str(value)))))
        try:
            plain = kind in (int, float, bool, types.NoneType, list, dict)
            encoding = _ANY if plain else Encoding(kind, ErrorShape())
            data = encoding.plain_json(value, "it", _ATTRIBUTE_LIMIT)
        except (TypeError, NameError):
            raise InvalidValue(f"its type, {kind.__name__}, has no stored form") from None
        stored = Typed(msgspec.Raw(data), "" if plain else name_of(kind))
        if not self._masking:
            return stored
        safe = _masked_value(stored)
        # The JSON of bytes is Base64, in which no URL can be seen or masked.
        shown = repr(value if safe == stored else _load(safe))
        is_number = isinstance(value, int | float)  # A status equals a short secret only by chance.
        if masked(shown, short=not is_number) != shown or masked_json(data, url_passwords=False) != data:
            raise InvalidValue("it holds a secret")
        return safe

    def _text(self, text: str) -> str:
        kept = masked(text, keep=MAX_TEXT_CHARACTERS) if self._masking else text
        kept = kept[: MAX_TEXT_CHARACTERS + 1].encode(errors="backslashreplace").decode()
        is_cut = max(len(text), len(kept)) > MAX_TEXT_CHARACTERS
        return f"{kept[:MAX_TEXT_CHARACTERS]}… (cut)" if is_cut else kept


def _masked_record(record: ErrorRecord) -> ErrorRecord:
    """Mask a record that was made without masking, or before a secret was revealed."""
    return msgspec.structs.replace(
        record,
        message=masked(record.message),
        args=tuple(map(_masked_value, record.args)),
        attributes={name: _masked_value(value) for name, value in record.attributes.items()},
        dropped={name: masked(reason) for name, reason in record.dropped.items()},
        notes=tuple(map(masked, record.notes)),
        cause=record.cause and _masked_record(record.cause),
        context=record.context and _masked_record(record.context),
        members=tuple(map(_masked_record, record.members)),
        traceback=masked(record.traceback),
    )


def _masked_value(value: Typed) -> Typed:
    return Typed(msgspec.Raw(masked_json(bytes(value.data))), value.kind)


def _is_printable(error: Any) -> bool:
    """Return whether an error's message can be made, which spells out the values that the error holds."""
    held = [fault["input"] for fault in error.errors()] if _is_validation_error(type(error)) else error.args
    if len(held) == 1 and isinstance(held[0], str):  # The message exists already, and will be cut.
        return True
    try:
        check_size(held, _MESSAGE_LIMIT)
    except TooLarge:
        return False
    except Unstorable:  # Python prints a cycle briefly, and gives up on great depth.
        pass
    return True


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message could not be made)"


def _without_engine_frames(frames: types.TracebackType | None) -> types.TracebackType | None:
    """Skip the engine's frames, which stand first in every traceback and tell the reader nothing."""
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("flowkit.", "journal.")):
        frames = frames.tb_next
    return frames


def _arguments_of(error: Any, masking: bool) -> tuple[object, ...]:
    if _is_validation_error(type(error)):
        details = error.json(include_url=False, include_context=False)
        return error.title, masked_json(details.encode()).decode() if masking else details
    return tuple(error.args[: 1 if isinstance(error, BaseExceptionGroup) else None])


def _is_validation_error(kind: type) -> bool:
    """Whether it is pydantic's, which keeps its state out of Python's reach."""
    return "pydantic_core" in sys.modules and issubclass(kind, sys.modules["pydantic_core"].ValidationError)


def _validation_error(kind: Any, title: str, details: str) -> Exception:
    custom = sys.modules["pydantic_core"].PydanticCustomError
    faults = [
        {"type": custom(each["type"], each["msg"]), "loc": tuple(each["loc"]), "input": each["input"]}
        for each in msgspec.json.decode(details)
    ]
    error: Exception = kind.from_exception_data(title, faults)
    return error


def attributes_of(error: BaseException) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each attribute of an exception, including those in slots."""
    yield from ((name, value) for name, value in vars(error).items() if not name.startswith("__"))
    for kind in type(error).__mro__:
        if kind is BaseExceptionGroup:
            continue
        for name, member in vars(kind).items():
            # Slots, and the fields of built-in errors such as `errno`, which are None when unset.
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                value = getattr(error, name, None)
                if value is not None or (kind.__module__ != "builtins" and hasattr(error, name)):
                    yield name, value


def _instantiate(
    kind: Any, record: ErrorRecord, args: tuple[Any, ...], members: list[Exception]
) -> Exception:
    if _is_validation_error(kind):
        return _validation_error(kind, *args)
    error = bare_error(kind, (*args, members) if issubclass(kind, BaseExceptionGroup) else args)
    for name, value in record.attributes.items():
        with suppress(AttributeError, TypeError, NameError, InvalidValue):  # Its class may have changed.
            BaseException.__setattr__(error, name, _load(value, attribute_types(kind).get(name, Any)))
    return error


def _with_types(value: object, annotation: Any) -> Typed:
    if annotation is not Any:
        with suppress(InvalidValue, TypeError):
            data, _ = Encoding[Any](annotation, ErrorShape()).round_trip(value, "it", limit=_ATTRIBUTE_LIMIT)
            return Typed(msgspec.Raw(data), _BY_ANNOTATION)
    check_size(value, _ATTRIBUTE_LIMIT)
    data = msgspec.json.encode(tagged.to_data(value, "$"))
    copy = tagged.from_data(msgspec.json.decode(data), "$")
    if len(data) > MAX_ATTRIBUTE_BYTES or not is_same(value, copy):
        raise Unstorable("it would not come back the same")
    return Typed(msgspec.Raw(data), _TAGGED)


def _notes_of(record: ErrorRecord) -> list[str]:
    notes = list(record.notes)
    if record.declared:
        notes += (f"Its {name} was not recorded, since {why}" for name, why in record.dropped.items())
    if record.traceback:
        notes.append(f"It was raised here:\n{record.traceback}")
    return notes


def _needs_stand_in(error: Exception, record: ErrorRecord) -> bool:
    """Return whether an error needs a subclass, to keep its message or to explain a missing attribute.

    A declared error explains that in a note instead. Pydantic's message lacks only a link to its manual.
    """
    if record.declared:
        return _message_of(error) != record.message and not _is_validation_error(type(error))
    return bool(record.dropped) or _message_of(error) != record.message


def _subclass_with_message(kind: type[Exception], record: ErrorRecord) -> type[Exception]:
    """Return a subclass that has the recorded message, and explains each attribute that is missing."""

    def explain(error: Exception, name: str) -> object:
        why = record.dropped.get(name) or record.dropped.get(f"_{name}")  # httpx has it behind a property.
        reason = f": it was not recorded, since {why}" if why else ""
        raise AttributeError(f"{kind.__name__} has no attribute {name!r}{reason}")

    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda error: record.message,
        "__getattr__": explain,
        STAND_IN: True,
    }
    return type(kind.__name__, (kind,), namespace)


def _load(value: Typed, annotation: Any = Any) -> object:
    """Return a stored argument or attribute, which is JSON data if its classes are missing or changed."""
    if value.kind == _TAGGED:
        with suppress(Unstorable):
            return tagged.from_data(msgspec.json.decode(value.data), "$")
    kind = find_class(value.kind, object) if ":" in value.kind else None
    if value.kind == _BY_ANNOTATION:
        kind = annotation
    with suppress(InvalidValue, TypeError, NameError):
        if kind is not None:
            return Encoding(kind, ErrorShape()).recall(value.data, "it")
    return _ANY.recall(value.data, "it")


def is_ctrl_c(error: BaseException) -> bool:
    """Return whether an error that was just caught may be a real Ctrl-C, which only the main thread gets."""
    return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def as_failure(error: BaseException) -> Exception:
    """Return what stands for an error of the author's code, so that `sys.exit` there ends only its step."""
    if isinstance(error, Exception):
        return error
    if is_ctrl_c(error) or isinstance(error, GeneratorExit):
        raise error
    failure = RuntimeError(f"the code raised {error!r}")
    failure.__cause__ = error
    return failure
