"""Secrets, which the journal knows only by name."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Self, TypeVar

from msgspec import Struct

from flowkit.errors import InvalidValue, MissingSecret, PlanError
from flowkit.plan.scope import caller_site

T = TypeVar("T")

MIN_SECRET_CHARACTERS = 6
"""A shorter value occurs by chance in ordinary text, so it is not looked for there."""


class Secret(Struct, frozen=True):
    """The name of an environment variable. Pass it to a step, and `reveal` it inside."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(
                "a Secret takes the name of an environment variable, as in Secret.env('API_KEY')"
            )

    @classmethod
    def env(cls, name: str) -> Self:
        """Refer to the environment variable `name` of whichever worker runs the step."""
        return cls(name)

    def reveal(self) -> str:
        """Return the value. From then on it is masked in the run's errors, progress and logs."""
        if _withheld.get():
            message = (
                f"a plan's values are recorded: pass the Secret {self.name} to an action, and reveal it there"
            )
            raise PlanError("secret_in_plan", message, caller_site())
        value = os.environ.get(self.name)
        if value is None:
            raise MissingSecret(f"the environment variable {self.name} is not set: set it for the worker")
        if (revealed := current_secrets.get()) is not None and len(value) >= MIN_SECRET_CHARACTERS:
            revealed.add(self.name, value)
        return value


class Revealed:
    """The secrets that a run has revealed."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, name: str, value: str) -> None:
        from json import dumps
        from urllib.parse import quote

        spellings = (value, repr(value)[1:-1], dumps(value, ensure_ascii=False)[1:-1], quote(value, safe=""))
        with self._lock:
            # Longest first, since masking a secret that is part of another would spare the rest of that.
            known = self._names | dict.fromkeys(spellings, name)
            self._names = {spelling: known[spelling] for spelling in sorted(known, key=len, reverse=True)}

    def __bool__(self) -> bool:
        return bool(self._names)

    def redact(self, text: str) -> str:
        for spelling, name in self._names.items():
            text = text.replace(spelling, f"<secret {name}>")
        return text

    def found_in(self, data: bytes) -> str | None:
        """Return the name of a secret that some JSON holds."""
        return next((name for spelling, name in self._names.items() if spelling.encode() in data), None)

    def refuse_in(self, data: bytes, what: str) -> None:
        """Raise if some JSON that is about to be recorded holds a secret."""
        if secret := self.found_in(data):
            raise InvalidValue(f"{what} would record the secret {secret}: pass the Secret, and not its value")


current_secrets: ContextVar[Revealed | None] = ContextVar("flowkit_secrets", default=None)
_withheld: ContextVar[bool] = ContextVar("flowkit_secrets_withheld", default=False)


def without_secrets(function: Callable[..., T], /, *arguments: object, **named: object) -> T:
    """Call code of a plan, in a context of its own. It can reveal no secret, since nothing would mask it."""
    context = copy_context()
    context.run(_withheld.set, True)
    return context.run(function, *arguments, **named)
