"""Refusing to send a value that holds more than its plain JSON does.

That JSON has a record's fields and a container's items. Any other attribute reaches the reader only if the
class works it out again.
"""

from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from flowkit.values.copies import IMMUTABLE, copy_of
from flowkit.values.differences import (
    FIELDS_SET,
    differences,
    generic_origin,
    has_no_hidden_state,
    path_of,
    state_of,
    stored_parts,
)
from flowkit.values.forms import form_of, forms_within, is_model, stored_fields
from flowkit.values.restoring import reconstruct_record
from flowkit.values.subclasses import attributes_of_container, base_of, is_subclassed
from flowkit.values.validators import dump, reader_of
from journal import Unstorable

_PRIVATE = "__pydantic_private__"
_SENT_TOO = frozenset((FIELDS_SET, "__pydantic_extra__"))
_SDK_REQUEST_IDS = frozenset(("_request_id", "_workspace_id"))
"""The OpenAI and Anthropic SDKs put these on each response. Refusing them would refuse every one."""


def refuse_lost_attributes(value: object) -> None:
    """Raise `Unstorable` if a reader who declared the value's own classes would still miss an attribute."""
    if type(value) in IMMUTABLE or has_no_hidden_state(value):
        return
    for steps, part in stored_parts(value):
        if is_subclassed(part) and state_of(part) is None and not isinstance(part, Enum):
            # Libraries keep their bookkeeping in private attributes.
            lost = [name for name in attributes_of_container(part) or () if not name.startswith("_")]
            fix = f"send {base_of(part).__name__}(value) for its items alone"
        else:
            lost, fix = _lost_attributes(part), "make it a field, or send a dict of what the reader needs"
        if lost:
            raise Unstorable(
                f"the attribute {min(lost)!r} of {type(part).__name__} at `{path_of(steps)}` "
                f"would be lost: {fix}"
            )


def refuse_lost_subclasses(model: Any) -> None:
    """Raise `Unstorable` if a field holds a subclass of its type, which pydantic writes as that type."""
    kind: Any = type(model)
    declared = _records_declared_in(kind)
    if not declared or not any(
        isinstance(part, declared) and type(part) not in declared
        for steps, part in stored_parts(model)
        if steps
    ):
        return
    if (copy := _read_back(model)) is None:
        return
    for steps, part, twin in differences(model, copy):
        is_of_base = isinstance(part, type(twin)) and generic_origin(type(part)) is not type(twin)
        if is_of_base and state_of(part) is not None:
            raise Unstorable(
                f"the {type(part).__name__} at `{kind.__name__}{path_of(steps)[1:]}` would come back as "
                f"{type(twin).__name__}: declare its exact type in that field"
            )


@lru_cache(maxsize=1024)
def _records_declared_in(model: Any) -> tuple[type, ...]:
    forms = (form for field in form_of(model).parts.values() for form in forms_within(field, in_model=True))
    kinds = {form.subject for form in forms if form.kind in ("record", "model")}
    return tuple(kind for kind in kinds if not issubclass(kind, dict | tuple))


def _lost_attributes(record: Any) -> list[str]:
    if not (unsent := _unsent_attributes(record)):
        return []
    made_again = _unsent_attributes(_read_back(record))
    return [
        name
        for name, part in unsent.items()
        if name not in made_again or any(differences(part, made_again[name], is_stored=False))
    ]


def _unsent_attributes(record: Any) -> dict[str, Any]:
    kind: Any = type(record)
    if not (state := state_of(record)):
        return {}
    state |= state.pop(_PRIVATE, {})
    others = state.keys() - _SENT_TOO - set(stored_fields(kind))
    if others and kind.__module__.startswith(("openai.", "anthropic.")):
        others -= _SDK_REQUEST_IDS
    return {name: state[name] for name in others}


def _read_back(record: Any) -> Any:
    """Return what a record's class makes of its fields alone, or `None` if it refuses them."""
    kind: Any = type(record)
    with suppress(Exception):  # A constructor may raise anything.
        if is_model(kind):
            return reader_of(kind).recall(dump(record, "$"), "$")
        fields = {name: copy_of(getattr(record, name)) for name in stored_fields(kind)}
        return reconstruct_record(kind, fields, "__init__")
    return None
