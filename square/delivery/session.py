"""`Session`, which says which agent is calling."""

import math
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from journal import Transaction
from square.delivery.state import SessionState, state_of
from square.environment import sessions_in


class Session(Struct, frozen=True):
    """One conversation of one agent. `channel` names its host, which Paseo may run as `paseo_agent`.

    `outer` has the sessions from whose shell that host was started.
    """

    id: str
    channel: str
    paseo_agent: str | None = None
    outer: tuple[str, ...] = ()

    @classmethod
    def of(cls, id: str, channel: str, environment: Mapping[str, str]) -> Self:
        """Return the session that a host has named."""
        others = sessions_in(environment)
        outer = tuple(other for other in others if other != id and others[other] != "paseo")
        paseo_agent = None if outer else environment.get("PASEO_AGENT_ID", "").strip() or None
        return cls(id, channel, paseo_agent, outer)

    @classmethod
    def calling(cls, tx: Transaction, environment: Mapping[str, str]) -> Self:
        """Return the session in whose shell a command runs. Of several, that is the innermost."""
        channels = sessions_in(environment)
        states = {id: state_of(tx, id) for id in channels if channels[id] != "paseo" or len(channels) == 1}
        outer = {id for state in states.values() if state for id in state.outer}

        def depth(id: str) -> tuple[bool, bool, float]:
            # SQUARE_SESSION_ID was set on purpose, so it wins. A session that no hook has reported counts
            # as the newest, so that it never acts under the names of an outer one.
            state = states[id]
            return id not in outer, channels[id] == "other", state.started_at if state else math.inf

        id = max(states, key=depth)
        return cls.of(id, channels[id], environment).latest(tx)

    def latest(self, tx: Transaction) -> Self:
        """Return the session that has taken this one's place since it was cleared, or else this one."""
        id, seen = self.id, set()
        while id not in seen and (state := state_of(tx, id)) and state.successor:
            seen.add(id)
            id = state.successor
        return type(self)(id, self.channel, self.paseo_agent, self.outer)

    def first_state(self, now: int) -> SessionState:
        """Return its state for when its host first reports it."""
        return SessionState(self.channel, now, now, outer=self.outer)
