"""Secrets, which the journal knows only by name."""

import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Self, TypeVar

from msgspec import Struct

from flowkit.errors import MissingSecret, PlanError
from flowkit.sites import caller_site
from flowkit.values.masking import remember_secret

T = TypeVar("T")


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
        """Return the value. From then on this process keeps it out of journals and of flowkit's logs."""
        if _in_plan.get():
            message = (
                f"a plan's values are recorded: pass the Secret {self.name} to an action, and reveal it there"
            )
            raise PlanError("secret_in_plan", message, caller_site())
        value = os.environ.get(self.name)
        if value is None:
            raise MissingSecret(f"the environment variable {self.name} is not set: set it for the worker")
        return remember_secret(self.name, value)


_in_plan: ContextVar[bool] = ContextVar("flowkit_secrets_withheld", default=False)


def without_secrets(function: Callable[..., T], /, *arguments: object, **named: object) -> T:
    """Call code of a plan, in a context of its own. It can reveal no secret, as plans are recorded."""
    context = copy_context()
    context.run(_in_plan.set, True)
    return context.run(function, *arguments, **named)
