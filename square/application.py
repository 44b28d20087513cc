"""What a caller outside Python gets: the library's operations, with a command's manners.

The library does exactly what it is asked. This layer brings a name back that had left, waits out a
hold, insists that a say names its audience, and tells a catcher when the conversation is over.

It is also the one place that stands between a caller and the journal. An `Application` is made for
one caller, and all that the caller writes passes through `_perform`. So whatever depends on who is
calling belongs here, and neither in the operations below nor in the commands above.
"""

import math
from collections.abc import Callable
from typing import Literal, TypeVar

from msgspec.structs import replace

from journal import WriteTransaction
from projections import square as facts
from square import catch, operations, presence, waiting
from square.admission import Utterance
from square.catch import Wanted
from square.errors import SquareError
from square.express import express
from square.results import Acted, Entered, Expressed
from square.square import Square
from square.vigil import Ended, Vigil
from square.waiting import Script

T = TypeVar("T")


class Application:
    """One caller, acting in one square under one name."""

    def __init__(self, square: Square, name: str) -> None:
        self.square = square
        self.name = name

    def join(self, *, takeover: bool = False) -> Entered:
        """Come in, or with `takeover` replace whoever stands under this name."""
        return self._perform(waiting.once(lambda tx: operations.join(tx, self.name, takeover=takeover)))

    def express(
        self,
        utterance: Utterance,
        *,
        wait: bool = True,
        on_wait: Callable[[SquareError], object] | None = None,
    ) -> Expressed:
        """Speak, coming back first if the name had left. `on_wait` hears why a wait begins."""
        timings = self.square.timings
        utterance = replace(utterance, needs_reach=True)

        def speak(tx: WriteTransaction) -> Expressed:
            # A refusal rolls the transaction back, so nobody returns without saying anything.
            speaker = facts.participant(tx, self.name)
            has_left = speaker is not None and speaker.done
            if has_left:
                operations.join(tx, self.name)
            return replace(express(tx, self.name, utterance, timings), rejoined=has_left)

        held_ms, throttled_ms = (timings.held_wait_budget_ms, math.inf) if wait else (0, 0)
        return self._perform(
            waiting.expressing(
                self.square.journal, speak, held_ms=held_ms, throttled_ms=throttled_ms, on_wait=on_wait
            )
        )

    def catch_now(self, wanted: Wanted) -> Ended:
        """Take what is there, held or not, and then say whether the conversation is over."""

        def take() -> Script[Ended]:
            caught = yield from waiting.catching(self.square.journal, self.name, wanted, None)
            with self.square.journal.read() as tx:
                ending = None if wanted.id else presence.ending(tx, catch.check(tx, self.name, wanted))
            return ending or ("caught" if caught.activities else "empty-now"), caught

        return self._perform(take())

    def catch_idle(self, wanted: Wanted, idle_ms: int, *, replace: bool = False) -> Ended:
        """Wait under a lease for says, for the end of the conversation, or for so long a quiet."""
        vigil = Vigil(self.square.journal, self.name, wanted, idle_ms, self.square.timings)
        return self._perform(vigil.keep(replace=replace))

    def attend(self, kind: Literal["listen", "ignore"], target: str) -> Acted:
        """Listen to a name, or ignore it."""
        return self._perform(waiting.once(lambda tx: operations.attend(tx, self.name, kind, target)))

    def hold(self, reason: str = "") -> Acted:
        """Join if need be, and hold the square."""
        return self._as_standing(lambda tx: operations.hold(tx, self.name, reason))

    def resume(self) -> Acted:
        """Join if need be, and end a hold."""
        return self._as_standing(lambda tx: operations.resume(tx, self.name))

    def done(self, body: str = "") -> Acted:
        """Join if need be, and leave."""
        return self._as_standing(lambda tx: operations.done(tx, self.name, body))

    def _as_standing(self, operation: Callable[[WriteTransaction], Acted]) -> Acted:
        def join_and_act(tx: WriteTransaction) -> Acted:
            operations.join(tx, self.name)
            return operation(tx)

        return self._perform(waiting.once(join_and_act))

    def _perform(self, script: Script[T]) -> T:
        """Run an operation. Before this call nothing is written; after it, all is committed."""
        return waiting.run(self.square.journal, script)
