"""The square's operations as the command, the MCP server and the console offer them.

The library does exactly what it is asked. This layer also reads mentions as people write them, rejoins
a name that had left, waits for a hold to end, and tells a catch when the conversation is over.

An `Application` is made for one caller, so whatever depends on who is calling belongs here, and
neither in the operations below nor in the commands above. A caller in an agent's session has
`SessionNames`. It takes a name that no session has, and is refused a name that another session has.
That check runs inside the transaction that would act under the name.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, TypeVar

from msgspec.structs import replace

from journal import JournalError, WriteTransaction
from projections import square as facts
from square import catch, holds
from square.addressing import with_written_mentions
from square.admission import Utterance
from square.catch import CatchEnding, Take, Wanted
from square.errors import Code, SquareError, invalid
from square.express import express
from square.reading import presence
from square.results import Acted, Caught, Entered, Expressed
from square.square import Square
from square.tasks import finish_utterance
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
        needs_audience: bool = True,
        on_wait: Callable[[SquareError], object] | None = None,
    ) -> Expressed:
        """Speak, and rejoin first if the name had left. `on_wait` is called with the reason for a wait."""
        self._confirm_shown()
        script = self._express_script(utterance, wait, on_wait, needs_audience=needs_audience)
        said = waiting.run(self.square.journal, script, self._check_name)
        self._renew_name()
        return wake_audience(self.square.journal, said, self.square.timings)

    async def aexpress(self, utterance: Utterance, *, wait: bool = True) -> Expressed:
        """Like `express`, for a caller who may cancel the wait, and who need not name an audience."""
        self._confirm_shown()
        script = self._express_script(utterance, wait)
        said = await waiting.arun(self.square.journal, script, self._check_name)
        self._renew_name()
        return await awake_audience(self.square.journal, said, self.square.timings)

    def finish_utterance(self, task: str, result: str, *, force: bool = False) -> Utterance:
        """Return what to express to finish a task."""
        with self.square.journal.read() as tx:
            return finish_utterance(tx, self.name, task, result, force=force)

    async def acatch(self, wanted: Wanted, idle_ms: int | None, take: Take) -> Caught:
        """Catch as the library does, with no lease. A wait that is cancelled has taken nothing."""
        self._require_name()
        script = waiting.catch_script(self.square.journal, self.name, wanted, idle_ms, take)
        return await waiting.arun(self.square.journal, script, self._check_name, takes=True)

    def catch_now(self, wanted: Wanted, take: Take = catch.catch) -> CatchEnding:
        """Catch without waiting, even during a hold, and report whether the conversation is over."""
        self._require_name()
        script = waiting.catch_script(self.square.journal, self.name, wanted, None, take)
        caught = waiting.run(self.square.journal, script, self._check_name)
        with self.square.journal.read() as tx:
            viewer = catch.checked_viewer(tx, self.name, wanted)
            ending = None if wanted.id else presence.end_of_conversation(tx, viewer)
        return ending or ("caught" if caught.activities else "empty-now"), caught

    def catch_idle(
        self, wanted: Wanted, idle_ms: int, *, replace: bool = False, take: Take = catch.catch
    ) -> CatchEnding:
        """Hold a lease and wait for a say, for the end of the conversation, or for `idle_ms` to pass."""
        from square.writing.leased_catch import LeasedCatch  # Only a wait needs it.

        in_session = self.session_names is not None
        leased = LeasedCatch(
            self.square.journal, self.name, wanted, idle_ms, self.square.timings, take, in_session=in_session
        )
        self._require_name()
        if self.session_names is not None and self.session_names.has_background_catch(self.name):
            with self.square.journal.read() as tx:
                return "replaced", catch.result(tx, self.name, wanted)
        # A takeover ends the wait by taking its lease, which is an outcome and not a refusal.
        return waiting.run(self.square.journal, leased.script(replace=replace))

    def set_attention(self, kind: Literal["listen", "ignore"], target: str) -> Acted:
        """Listen to a name, or ignore it."""
        return self._write(lambda tx: operations.set_attention(tx, self.name, kind, target), None)

    def unlisten(self, target: str) -> bool:
        """Stop listening to a name, and return whether that changed anything."""
        return self._write(lambda tx: operations.unlisten(tx, self.name, target), None)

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
        self,
        utterance: Utterance,
        wait: bool,
        on_wait: Callable[[SquareError], object] | None = None,
        *,
        needs_audience: bool = False,
    ) -> Script[Expressed]:
        timings = self.square.timings

        def speak(tx: WriteTransaction) -> Expressed:
            # A refusal rolls the transaction back, so nobody returns without saying anything.
            speaker = facts.participant(tx, self.name)
            has_left = speaker is not None and speaker.done
            if has_left:
                operations.join(tx, self.name)
            spelt_out = with_written_mentions(tx, self.name, utterance, needs_audience=needs_audience)
            return replace(express(tx, self.name, spelt_out, timings=timings), rejoined=has_left)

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

    def _confirm_shown(self) -> None:
        """An agent that speaks has read what a hook showed it, and must not be told to catch that."""
        if (names := self.session_names) is not None:
            from square.delivery.presenter import Presenter  # Only a host's session needs it.

            with suppress(SquareError, JournalError):
                if names.is_own(self.name):
                    Presenter(names.ledger, names.session.id).confirm()

    def _renew_name(self) -> None:
        """Take or renew the name for the session. A failure is ignored: the operation does not need it."""
        if self.session_names is not None:
            with suppress(SquareError, JournalError):
                self.session_names.bind(self.name)
