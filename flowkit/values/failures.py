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
from typing import Any

import msgspec

from flowkit.errors import InvalidValue
from flowkit.fault import Fault
from flowkit.values.classes import find_class, name_of
from flowkit.values.encoding import Encoding
from flowkit.values.masking import masked, masked_json
from flowkit.values.ordered_sets import class_of
from flowkit.values.parts import at_path, expect_type
from flowkit.values.responses import recordable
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


class ErrorShape:
    """How an exception is stored when it is an argument or a result, or a part of one."""

    def to_data(self, value: BaseException, path: str) -> object:
        expect_type(value, BaseException, path)
        # Like any value, it is kept as it is or refused. A mask would change the key of a call that takes it.
        return record_error(value, masking=False)

    def from_data(self, data: object, path: str) -> object:
        try:
            return rebuild_error(msgspec.json.decode(msgspec.json.encode(data), type=ErrorRecord))
        except msgspec.ValidationError as error:
            raise at_path(error, path) from None


_ANY: Encoding[Any] = Encoding(Any, ErrorShape())


def record_error(
    error: BaseException, *, faults: Mapping[Any, Any] | None = None, masking: bool = True
) -> ErrorRecord:
    """Describe an exception as data, with secrets and the passwords in URLs masked."""
    record = _Recorder(masking).record(error, depth=1)
    return record if record.fault else msgspec.structs.replace(record, fault=Fault.of(error, faults).kind)


def rebuild_error(record: ErrorRecord, *, like: BaseException | None = None) -> Exception:
    """Make the exception that a record describes. `like` is the original, where it is still at hand."""
    args = tuple(_load(arg) for arg in record.args)
    members = [rebuild_error(member) for member in record.members]
    classes = (_find_error_class(record.lineage[at:], like) for at in range(len(record.lineage)))
    for kind in (*(kind for kind in classes if kind and issubclass(kind, Exception)), Exception):
        with suppress(Exception):
            error = _instantiate(kind, record, args, members)
            with suppress(TypeError):  # Some classes cannot be subclassed.
                if record.dropped or _message_of(error) != record.message:
                    error = _instantiate(_subclass_with_message(kind, record), record, args, members)
            break
    # Assigned through the base class, since the error's own may be frozen.
    for link, linked in (("__context__", record.context), ("__cause__", record.cause)):
        if linked is not None:
            BaseException.__setattr__(error, link, rebuild_error(linked, like=getattr(like, link, None)))
    if notes := [*record.notes, *([f"It was raised here:\n{record.traceback}"] if record.traceback else ())]:
        BaseException.__setattr__(error, "__notes__", notes)
    vars(error)[_RECORD] = record
    return error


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
            lineage=tuple(map(name_of, _lineage_of(type(error)))),
            message=self._text(_message_of(error)) if printable else "(its message is too large to make)",
            args=tuple(
                self._argument(arg)
                for arg in (_arguments_of(error, self._masking) if printable else error.args)
            ),
            attributes=attributes,
            dropped=dropped,
            notes=tuple(self._text(str(note)) for note in getattr(error, "__notes__", ())),
            cause=self.record(error.__cause__, depth + 1) if error.__cause__ is not None and deeper else None,
            context=self.record(context, depth + 1) if context is not None and deeper else None,
            members=tuple(self.record(member, max(depth + 1, MAX_CHAIN - 2)) for member in members if deeper),
            traceback=self._text("".join(frames).rstrip()),
        )

    def _attributes(self, error: BaseException) -> tuple[dict[str, Typed], dict[str, str]]:
        attributes: dict[str, Typed] = {}
        dropped: dict[str, str] = {}
        for name, value in attributes_of(error):
            try:
                attributes[name] = self._store(recordable(name, value))
            except InvalidValue as reason:
                dropped[name] = self._text(str(reason))
        return attributes, dropped

    def _argument(self, value: object) -> Typed:
        try:
            return self._store(value)
        except InvalidValue:
            return self._store(f"<{type(value).__name__}>")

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
        if masked(shown) != shown or masked_json(data, url_passwords=False) != data:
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
        with suppress(AttributeError, TypeError):
            BaseException.__setattr__(error, name, _load(value))
    return error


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
        "__flowkit_stand_in__": True,
    }
    return type(kind.__name__, (kind,), namespace)


def _load(value: Typed) -> object:
    kind = find_class(value.kind, object) if value.kind else None
    with suppress(InvalidValue, TypeError, NameError):
        if kind is not None:
            return Encoding(kind, ErrorShape()).recall(value.data, "it")
    return _ANY.recall(value.data, "it")


def _find_error_class(lineage: tuple[str, ...], like: BaseException | None) -> type[BaseException] | None:
    if like is not None and name_of(type(like)) == lineage[0]:
        return type(like)
    kind = find_class(lineage[0], BaseException)
    if kind is None or name_of(kind) == lineage[0]:
        return kind
    # A class in another module is the same one only if it descends from the same classes.
    recorded = {name.partition(":")[2] for name in lineage}
    return kind if all(base.__qualname__ in recorded for base in _lineage_of(kind)) else None


def _lineage_of(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if issubclass(base, BaseException)]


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
