"""`Session`, which says which agent is calling."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct


class Session(Struct, frozen=True):
    """One conversation of one agent. `channel` names its host, which Paseo may run as `paseo_agent`."""

    id: str
    channel: str
    paseo_agent: str | None = None

    @property
    def can_be_woken(self) -> bool:
        """Whether its host has a command by which a sender can start a turn."""
        return self.paseo_agent is not None or self.channel == "codex"

    @property
    def is_reached_when_idle(self) -> bool:
        """Whether mail starts a turn by itself, through a wake or a plugin."""
        return self.can_be_woken or self.channel in ("opencode", "pi")

    @classmethod
    def of(cls, id: str, channel: str, environment: Mapping[str, str]) -> Self:
        """Return the session that a host has named."""
        return cls(id, channel, environment.get("PASEO_AGENT_ID", "").strip() or None)
