"""Tokens: the address of one wait in one run, as text that can travel in a URL or a command."""

import base64
from typing import NamedTuple, Self

import msgspec

from flowkit.errors import Refused
from journal.common.terminal import one_line

MAX_TOKEN_CHARACTERS = 8192


class Token(NamedTuple):
    """Names one wait of one run. It is no secret: whoever can open the journal can list the tokens."""

    flow: str
    run: str
    name: str

    def __str__(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(tuple(self))).rstrip(b"=").decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a token, or raise `Refused`."""
        try:
            if len(text) > MAX_TOKEN_CHARACTERS:
                raise ValueError(text)
            data = base64.b64decode(text.strip() + "=" * (-len(text.strip()) % 4), b"-_", validate=True)
            token = cls(*msgspec.json.decode(data, type=tuple[str, str, str]))
            if not all(part.isprintable() for part in token):
                raise ValueError(text)
        except (ValueError, TypeError, msgspec.DecodeError):
            raise malformed(text) from None
        return token


def malformed(text: object) -> Refused:
    return Refused(
        "malformed_token", f"the token {one_line(repr(text), 60)} is not one of ours: copy it whole"
    )
