"""An inline flow, or an action that awaits steps, keeps the defaults that it first had.

It passes them on as if they had been given, so its steps could not tell a changed default from an edit.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from flowkit.definition.contract import Contract
from flowkit.definition.fingerprints import Note, Notes
from flowkit.definition.references import Known
from flowkit.errors import InvalidValue
from flowkit.values.masking import masked_json


def with_first_defaults(
    contract: Contract, given: Mapping[str, Any], owner: str, recorded: Notes, noted: dict[Note, None]
) -> Mapping[str, Any]:
    """Return arguments with the defaults that are `recorded` for an owner, and add any others to `noted`."""
    arguments = dict(given)
    for name, argument in given.items():
        if type(argument) is not Known or not argument.is_default:
            continue
        subject = f"{owner}.{name}="
        if (first := next(iter(recorded.get(subject, ())), None)) is None:
            if masked_json(argument.data, url_passwords=False) == argument.data:
                noted[subject, argument.data.decode()] = None
        elif first.encode() != argument.data:
            with suppress(InvalidValue):  # Its type has changed too, so today's default must do.
                arguments |= contract.store({name: contract.codec_of(name).recall(first.encode(), name)})
    return arguments
