"""`Participant`, which acts in a square under one name."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Concatenate, Literal, ParamSpec, TypeVar

from journal import Duration, Journal, WriteTransaction
from square import holds
from square.admission import Utterance
from square.catch import Wanted
from square.express import express
from square.limits import DEFAULT_PAGE, Timings, checked_wait_ms
from square.reading import views
from square.results import Acted, Activity, Caught, Entered, Expressed
from square.rules import roster
from square.tasks import finish_utterance
from square.waking import awake_audience, wake_audience
from square.writing import operations, waiting

P = ParamSpec("P")
T = TypeVar("T")


class Participant:
    """Acts under one name. It keeps no state, so any number of threads and processes may share the name."""

    def __init__(self, journal: Journal, name: str, timings: Timings) -> None:
        self.name = name
        self._journal = journal
        self._timings = timings

    def join(self, *, takeover: bool = False) -> Entered:
        """Come in, or come back. With `takeover`, a standing name leaves and returns in one commit."""
        entered = self._write(operations.join, takeover=takeover)
        self.name = entered.participant
        return entered

    def express(
        self,
        body: str,
        *,
        mentions: str | Iterable[str] = (),
        no_mention: bool = False,
        bell: bool = False,
        reply: str | None = None,
        force: bool = False,
        wait: Duration = 0,
    ) -> Expressed:
        """Say something to those it mentions, the author it replies to, and whoever listens.

        `bell` reaches everyone instead. `no_mention` takes no `@` in the body for a mention. `force`
        speaks although older says are unread. `wait` is how long to sit out a hold or the throttle.
        """
        named = roster.as_names(mentions)
        utterance = Utterance(
            body, mentions=named, no_mention=no_mention, bell=bell, reply=reply, force=force
        )
        said = waiting.run(self._journal, self._express_script(utterance, wait))
        return wake_audience(self._journal, said, self._timings)

    async def aexpress(
        self,
        body: str,
        *,
        mentions: str | Iterable[str] = (),
        no_mention: bool = False,
        bell: bool = False,
        reply: str | None = None,
        force: bool = False,
        wait: Duration = 0,
    ) -> Expressed:
        """Like `express`, without blocking the event loop."""
        named = roster.as_names(mentions)
        utterance = Utterance(
            body, mentions=named, no_mention=no_mention, bell=bell, reply=reply, force=force
        )
        said = await waiting.arun(self._journal, self._express_script(utterance, wait))
        return await awake_audience(self._journal, said, self._timings)

    def finish(self, task: str, result: str, *, force: bool = False, wait: Duration = 0) -> Expressed:
        """Give the result of a task that a flow handed this name. A `notice` says why it did not count."""
        with self._journal.read() as tx:
            utterance = finish_utterance(tx, self.name, task, result, force=force)
        said = waiting.run(self._journal, self._express_script(utterance, wait))
        return wake_audience(self._journal, said, self._timings)

    def catch(
        self,
        *,
        id: str | None = None,
        idle: Duration | None = None,
        from_: str | Iterable[str] | None = None,
        mention: bool | None = None,
        limit: int | None = None,
    ) -> Caught:
        """Take the oldest unseen says for this name, ten unless `limit` says otherwise, and mark them seen.

        `idle` is how long to wait if there are none. `from_` keeps to some senders, and `mention`
        leaves out what came only by listening. `id` alone takes one say, even for a second time.
        """
        return waiting.run(self._journal, self._catch_script(id, idle, from_, mention, limit))

    async def acatch(
        self,
        *,
        id: str | None = None,
        idle: Duration | None = None,
        from_: str | Iterable[str] | None = None,
        mention: bool | None = None,
        limit: int | None = None,
    ) -> Caught:
        """Like `catch`, without blocking the event loop."""
        return await waiting.arun(
            self._journal, self._catch_script(id, idle, from_, mention, limit), takes=True
        )

    def listen(self, target: str) -> Acted:
        """Get all that `target` says from now on."""
        return self._write(operations.set_attention, "listen", target)

    def unlisten(self, target: str) -> bool:
        """Stop listening to `target`, and return whether this name did. Their mentions still arrive."""
        return self._write(operations.unlisten, target)

    def ignore(self, target: str) -> Acted:
        """Get nothing but bells from `target` from now on."""
        return self._write(operations.set_attention, "ignore", target)

    def listening(self) -> list[str]:
        """Return whom this name listens to, oldest first."""
        with self._journal.read() as tx:
            return list(views.listening(tx, roster.require_actor(tx, self.name).name))

    def hold(self, reason: str = "") -> Acted:
        """Stop everyone from speaking until someone resumes."""
        return self._write(holds.hold, reason)

    def resume(self) -> Acted:
        """End a hold, whoever began it."""
        return self._write(holds.resume)

    def done(self, body: str = "") -> Acted:
        """Leave. Unseen says can still be caught, and the name may join again. Any `body` is refused."""
        return self._write(operations.done, body)

    def history(
        self,
        *,
        limit: int | None = DEFAULT_PAGE,
        order: Literal["asc", "desc"] = "asc",
        before: str | None = None,
        after: str | None = None,
        from_: str | Iterable[str] | None = None,
        mention: str | None = None,
        grep: str | None = None,
        fixed: str | None = None,
    ) -> list[Activity]:
        """Like `Square.history`, with the last ten by default. It marks nothing as seen."""
        from square.reading.history import Query, history  # Speaking and catching should not pay for it.

        senders = None if from_ is None else roster.as_names(from_)
        with self._journal.read() as tx:
            return history(tx, Query(limit, order, before, after, senders, mention, grep, fixed)).activities

    def __repr__(self) -> str:
        return f"<Participant @{self.name} in {self._journal.location}>"

    def _write(
        self, operation: Callable[Concatenate[WriteTransaction, str, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self._journal.write() as tx:
            return operation(tx, self.name, *args, **kwargs)

    def _express_script(self, utterance: Utterance, wait: Duration) -> waiting.Script[Expressed]:
        wait_ms = checked_wait_ms(wait, "wait")
        speak = partial(express, name=self.name, utterance=utterance, timings=self._timings)
        return waiting.express_script(self._journal, speak, held_ms=wait_ms, throttled_ms=wait_ms)

    def _catch_script(
        self,
        id: str | None,
        idle: Duration | None,
        from_: str | Iterable[str] | None,
        mention: bool | None,
        limit: int | None,
    ) -> waiting.Script[Caught]:
        senders = None if from_ is None else roster.as_names(from_)
        wanted = Wanted(id=id, from_=senders, mention=mention, limit=limit)
        idle_ms = None if idle is None else checked_wait_ms(idle, "idle")
        return waiting.catch_script(self._journal, self.name, wanted, idle_ms)
