"""The square's operations as the command and the MCP server offer them.

The library does exactly what it is asked. This layer also rejoins a name that had left, waits for a
hold to end, requires a say to name its audience, and tells a catch when the conversation is over.

An `Application` is made for one caller, so whatever depends on who is calling belongs here, and
neither in the operations below nor in the commands above. A caller in an agent's session has
`SessionNames`. It takes a name that no session has, and is refused a name that another session has.
That check runs inside the transaction that would act under the name.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, TypeVar

from msgspec.structs import asdict, replace

from journal import JournalError, WriteTransaction
from projections import square as facts
from square import catch, holds
from square.admission import AddressedUtterance, Utterance
from square.catch import CatchEnding, Wanted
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

    def __init__(self, square: Square, name: str, session_names: "SessionNames | None" = None) -> None:
        self.square = square
        self.name = name
        self.session_names = session_names

    def join(self, *, takeover: bool = False) -> Entered:
        """Join, or with `takeover` take the name from the session that has it."""

        def enter(tx: WriteTransaction) -> Entered:
            entered = operations.join(tx, self.name, takeover=takeover)
            if entered.kind == "taken-over" and self.session_names is None:
                raise invalid(
                    f"only an agent's session can take @{entered.participant} over: "
                    "without one, just act under the name, or set SQUARE_SESSION_ID"
                )
            return entered

        entered = self._write(enter, None if takeover else "already_joined")
        if self.session_names is not None:
            self.session_names.bind(self.name, takeover=takeover)
        return entered

    def express(
        self,
        utterance: Utterance,
        *,
        wait: bool = True,
        on_wait: Callable[[SquareError], object] | None = None,
    ) -> Expressed:
        """Speak, and rejoin first if the name had left. `on_wait` is called with the reason for a wait."""
        script = self._express_script(AddressedUtterance(**asdict(utterance)), wait, on_wait)
        said = waiting.run(self.square.journal, script, self._check_name)
        self._renew_name()
        return wake_audience(self.square.journal, said, self.square.timings)

    async def aexpress(self, utterance: Utterance, *, wait: bool = True) -> Expressed:
        """Like `express`, for a caller who may cancel the wait, and who need not name an audience."""
        script = self._express_script(utterance, wait)
        said = await waiting.arun(self.square.journal, script, self._check_name)
        self._renew_name()
        return await awake_audience(self.square.journal, said, self.square.timings)

    async def acatch(self, wanted: Wanted, idle_ms: int | None) -> Caught:
        """Catch as the library does, with no lease. A wait that is cancelled has taken nothing."""
        self._require_name()
        script = waiting.catch_script(self.square.journal, self.name, wanted, idle_ms)
        return await waiting.arun(self.square.journal, script, self._check_name, takes=True)

    def catch_now(self, wanted: Wanted) -> CatchEnding:
        """Catch without waiting, even during a hold, and report whether the conversation is over."""
        self._require_name()
        script = waiting.catch_script(self.square.journal, self.name, wanted, None)
        caught = waiting.run(self.square.journal, script, self._check_name)
        with self.square.journal.read() as tx:
            viewer = catch.checked_viewer(tx, self.name, wanted)
            ending = None if wanted.id else presence.end_of_conversation(tx, viewer)
        return ending or ("caught" if caught.activities else "empty-now"), caught

    def catch_idle(self, wanted: Wanted, idle_ms: int, *, replace: bool = False) -> CatchEnding:
        """Hold a lease and wait for a say, for the end of the conversation, or for `idle_ms` to pass."""
        from square.writing.leased_catch import LeasedCatch  # Only a wait needs it.

        leased = LeasedCatch(self.square.journal, self.name, wanted, idle_ms, self.square.timings)
        self._require_name()
        # A takeover ends the wait by taking its lease, which is an outcome and not a refusal.
        return waiting.run(self.square.journal, leased.script(replace=replace))

    def set_attention(self, kind: Literal["listen", "ignore"], target: str) -> Acted:
        """Listen to a name, or ignore it."""
        return self._write(lambda tx: operations.set_attention(tx, self.name, kind, target), None)

    def hold(self, reason: str = "") -> Acted:
        """Join if need be, and hold the square."""
        return self._join_and_act(lambda tx: holds.hold(tx, self.name, reason))

    def resume(self) -> Acted:
        """Join if need be, and end a hold."""
        return self._join_and_act(lambda tx: holds.resume(tx, self.name))

    def done(self) -> Acted:
        """Join if need be, and leave."""

        def leave(tx: WriteTransaction) -> Acted:
            if self.session_names is not None:
                self.session_names.drop_routes(tx, self.name)
            return operations.done(tx, self.name)

        left = self._join_and_act(leave, "already_done")
        if self.session_names is not None:
            with suppress(SquareError, JournalError):  # The binding has lapsed in any case.
                self.session_names.unbind(self.name)
        return left

    def _express_script(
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
        return waiting.express_script(
            self.square.journal, speak, held_ms=held_ms, throttled_ms=throttled_ms, on_wait=on_wait
        )

    def _join_and_act(
        self, operation: Callable[[WriteTransaction], Acted], refusal: Code = "already_joined"
    ) -> Acted:
        def join_and_act(tx: WriteTransaction) -> Acted:
            operations.join(tx, self.name)
            return operation(tx)

        acted = self._write(join_and_act, refusal)
        self._renew_name()
        return acted

    def _write(self, work: Callable[[WriteTransaction], T], refusal: Code | None) -> T:
        """Commit some work. If another session has the name, raise `refusal`, unless that is None."""
        with self.square.journal.write() as tx:
            if refusal is not None:
                self._check_name(tx, refusal)
            return work(tx)

    def _check_name(self, tx: WriteTransaction, refusal: Code = "already_joined") -> None:
        if self.session_names is not None:
            self.session_names.check(tx, self.name, refusal)

    def _require_name(self) -> None:
        """Check the name before a catch, which may find nothing and so never open a write transaction."""
        if self.session_names is not None:
            with self.square.journal.read() as tx:
                self.session_names.check(tx, self.name)
            self._renew_name()

    def _renew_name(self) -> None:
        """Take or renew the name for the session. A failure is ignored: the operation does not need it."""
        if self.session_names is not None:
            with suppress(SquareError, JournalError):
                self.session_names.bind(self.name)
