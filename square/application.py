"""What a caller outside Python gets: the library's operations, with a command's manners.

The library does exactly what it is asked. This layer brings a name back that had left, waits out a
hold, insists that a say names its audience, and tells a catcher when the conversation is over.

It is also the one place that stands between a caller and the journal. An `Application` is made for
one caller, so whatever depends on who is calling belongs here, and neither in the operations below
nor in the commands above. A caller in a host session has a `SessionNames`: it is refused a name that
another session has, inside the transaction that would act under it, and it takes a name that none has.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, TypeVar

from msgspec.structs import asdict, replace

from journal import JournalError, WriteTransaction
from projections import square as facts
from square import catch, holds
from square.admission import PointedUtterance, Utterance
from square.catch import Ended, Wanted
from square.errors import Code, SquareError, invalid
from square.express import express
from square.reading import presence
from square.results import Acted, Caught, Entered, Expressed
from square.square import Square
from square.waking import awake_audience, wake_audience
from square.writing import operations, waiting
from square.writing.waiting import Script

if TYPE_CHECKING:
    from square.delivery.ownership import SessionNames

T = TypeVar("T")


class Application:
    """One caller, acting in one square under one name."""

    def __init__(self, square: Square, name: str, tenant: "SessionNames | None" = None) -> None:
        self.square = square
        self.name = name
        self.tenant = tenant

    def join(self, *, takeover: bool = False) -> Entered:
        """Come in, or with `takeover` replace whoever stands under this name."""

        def enter(tx: WriteTransaction) -> Entered:
            entered = operations.join(tx, self.name, takeover=takeover)
            if entered.kind == "taken-over" and self.tenant is None:
                raise invalid(
                    f"only an agent's session can take @{entered.participant} over: "
                    "without one, just act under the name, or set SQUARE_SESSION_ID"
                )
            return entered

        entered = self._perform(waiting.once(enter), None if takeover else "already_joined")
        if self.tenant is not None:
            self.tenant.bind(self.name, takeover=takeover)
        return entered

    def express(
        self,
        utterance: Utterance,
        *,
        wait: bool = True,
        on_wait: Callable[[SquareError], object] | None = None,
    ) -> Expressed:
        """Speak, coming back first if the name had left. `on_wait` hears why a wait begins."""
        said = self._perform(self._expressing(PointedUtterance(**asdict(utterance)), wait, on_wait))
        self._keep_name()
        return wake_audience(self.square.journal, said, self.square.timings)

    async def aexpress(self, utterance: Utterance, *, wait: bool = True) -> Expressed:
        """Like `express`, for a caller who may cancel the wait, and who need not name an audience."""
        said = await waiting.arun(self.square.journal, self._expressing(utterance, wait), self._guard())
        self._keep_name()
        return await awake_audience(self.square.journal, said, self.square.timings)

    async def acatch(self, wanted: Wanted, idle_ms: int | None) -> Caught:
        """Catch as the library does, with no lease. A wait that is cancelled has taken nothing."""
        self._require_name()
        script = waiting.catching(self.square.journal, self.name, wanted, idle_ms)
        return await waiting.arun(self.square.journal, script, self._guard())

    def catch_now(self, wanted: Wanted) -> Ended:
        """Take what is there, held or not, and then say whether the conversation is over."""

        def take() -> Script[Ended]:
            caught = yield from waiting.catching(self.square.journal, self.name, wanted, None)
            with self.square.journal.read() as tx:
                ending = None if wanted.id else presence.ending(tx, catch.check(tx, self.name, wanted))
            return ending or ("caught" if caught.activities else "empty-now"), caught

        self._require_name()
        return self._perform(take())

    def catch_idle(self, wanted: Wanted, idle_ms: int, *, replace: bool = False) -> Ended:
        """Wait under a lease for says, for the end of the conversation, or for so long a quiet."""
        from square.writing.leased_catch import Vigil  # Only a wait needs it.

        vigil = Vigil(self.square.journal, self.name, wanted, idle_ms, self.square.timings)
        self._require_name()
        # A takeover ends the wait by taking its lease, which is an outcome and not a refusal.
        return self._perform(vigil.keep(replace=replace), None)

    def attend(self, kind: Literal["listen", "ignore"], target: str) -> Acted:
        """Listen to a name, or ignore it."""
        return self._perform(waiting.once(lambda tx: operations.attend(tx, self.name, kind, target)), None)

    def hold(self, reason: str = "") -> Acted:
        """Join if need be, and hold the square."""
        return self._as_standing(lambda tx: holds.hold(tx, self.name, reason))

    def resume(self) -> Acted:
        """Join if need be, and end a hold."""
        return self._as_standing(lambda tx: holds.resume(tx, self.name))

    def done(self, body: str = "") -> Acted:
        """Join if need be, and leave."""

        def leave(tx: WriteTransaction) -> Acted:
            if self.tenant is not None:
                self.tenant.drop_routes(tx, self.name)
            return operations.done(tx, self.name, body)

        left = self._as_standing(leave, "already_done")
        if self.tenant is not None:
            with suppress(SquareError, JournalError):  # The binding has lapsed in any case.
                self.tenant.unbind(self.name)
        return left

    def _expressing(
        self, utterance: Utterance, wait: bool, on_wait: Callable[[SquareError], object] | None = None
    ) -> Script[Expressed]:
        timings = self.square.timings

        def speak(tx: WriteTransaction) -> Expressed:
            # A refusal rolls the transaction back, so nobody returns without saying anything.
            speaker = facts.participant(tx, self.name)
            has_left = speaker is not None and speaker.done
            if has_left:
                operations.join(tx, self.name)
            return replace(express(tx, self.name, utterance, timings=timings), rejoined=has_left)

        held_ms, throttled_ms = (timings.held_wait_budget_ms, math.inf) if wait else (0, 0)
        return waiting.expressing(
            self.square.journal, speak, held_ms=held_ms, throttled_ms=throttled_ms, on_wait=on_wait
        )

    def _as_standing(
        self, operation: Callable[[WriteTransaction], Acted], refusal: Code = "already_joined"
    ) -> Acted:
        def join_and_act(tx: WriteTransaction) -> Acted:
            operations.join(tx, self.name)
            return operation(tx)

        acted = self._perform(waiting.once(join_and_act), refusal)
        self._keep_name()
        return acted

    def _perform(self, script: Script[T], refusal: Code | None = "already_joined") -> T:
        """Run an operation. With a `refusal`, that is the answer if another session has the name."""
        return waiting.run(self.square.journal, script, self._guard(refusal) if refusal else None)

    def _guard(self, refusal: Code = "already_joined") -> waiting.Guard | None:
        tenant = self.tenant
        return None if tenant is None else lambda tx: tenant.check(tx, self.name, refusal)

    def _require_name(self) -> None:
        """Check before a catch, which may find nothing and so never write."""
        if self.tenant is not None:
            with self.square.journal.read() as tx:
                self.tenant.check(tx, self.name)
            self._keep_name()

    def _keep_name(self) -> None:
        """Take or renew the name. What the caller came for does not depend on it."""
        if self.tenant is not None:
            with suppress(SquareError, JournalError):
                self.tenant.bind(self.name)
