"""Waking idle agents through their routes: right after a say, and in sweeps that make up for failures.

    find what is eligible -> claim, checking again -> check the square once more -> send -> evidence

A wake is recorded as `dispatching` before it is sent. If its sender then dies, nobody can know
whether it arrived, so it reads as `unknown` and is not repeated. One message covers all of a seat's
eligible says. A session in the middle of a turn is left alone: its next boundary shows the mail. So is
one that has a watcher, which wakes it from outside any sandbox.
"""

import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from journal import Journal, WriteTransaction
from projections import host
from projections import square as facts
from projections.host.events import Attempted
from projections.host.model import Binding, Evidence, Outcome
from projections.square.model import Route, name_key
from square.delivery import brake, routes, wording
from square.delivery.inbox import Mail, mail_of, retry_at
from square.delivery.ledger import ACCESS_ERRORS, Ledger, canonical, ledger_path
from square.delivery.state import availability, state_of
from square.limits import Timings
from square.results import NOBODY_WOKEN, Delivery

if TYPE_CHECKING:
    from square.delivery.transports import Transport

SWEEP_LIMIT = 8

_CONCURRENT_SENDS = 8
_TIMEOUTS_PER_ROUND = 6
"""A round of wakes may take this many times one send's timeout. Sessions that it misses stay eligible."""
_SHORTEST_SEND_SECONDS = 0.5


class WakeTarget(Struct, frozen=True):
    """A session that may be woken, with its usable routes and the mail to wake it for."""

    binding: Binding
    routes: list[Route]
    mail: list[Mail]
    is_interrupted: bool = False


def after_say(journal: Journal, recipients: Collection[str], timings: Timings) -> Delivery:
    """Wake the recipients of a say that has committed. Nothing that goes wrong here is raised."""
    path = ledger_path(os.environ)
    try:
        if not path.exists():
            return NOBODY_WOKEN
        with Ledger(path, clock=journal.clock, timings=timings, timeout=5) as ledger:
            return dispatch(ledger, journal, targets(ledger, journal, recipients))
    except (*ACCESS_ERRORS, OSError):
        return Delivery(1, 0, 1, 0, 0)


def sweep(
    ledger: Ledger,
    journal: Journal,
    *,
    limit: int | None = SWEEP_LIMIT,
    back_off: bool = True,
    seconds: float | None = None,
) -> Delivery:
    """Wake sessions for the oldest `limit` eligible says. Says that are withheld do not count towards it.

    With `back_off`, a wake that failed is retried only after a wait that grows with each failure.
    """
    now = journal.clock.now()

    def is_due(mail: Mail) -> bool:
        return not back_off or retry_at(mail.wake) <= now

    found = targets(ledger, journal)
    oldest = set(sorted({mail.say.index for one in found for mail in filter(is_due, one.mail)})[:limit])
    chosen = [one for one in found if any(mail.say.index in oldest and is_due(mail) for mail in one.mail)]
    return dispatch(ledger, journal, chosen, seconds)


def targets(ledger: Ledger, journal: Journal, names: Collection[str] | None = None) -> list[WakeTarget]:
    """Return the sessions without a watcher that may be woken now, in roster order, of `names` if given."""
    location, wanted = canonical(journal.location), None if names is None else set(map(name_key, names))
    bindings = []
    with journal.read() as tx, ledger.journal.read() as ledger_tx:
        routed = {name_key(route.participant) for route in facts.routes(tx)}
        for fact in facts.roster(tx) if routed else ():
            key = name_key(fact.name)
            if fact.unseen_count and key in routed and (wanted is None or key in wanted):
                binding = host.binding(ledger_tx, location, fact.name)
                if binding is not None and ledger.watcher_of(ledger_tx, binding.session_id) is None:
                    bindings.append(binding)
    found = (target_for(ledger, journal, binding) for binding in bindings)
    return [target for target in found if target is not None and target.routes]


def target_for(ledger: Ledger, journal: Journal, binding: Binding) -> WakeTarget | None:
    """Return the mail for which a binding's session may be woken now, if there is any."""
    with ledger.journal.read() as ledger_tx:
        state = state_of(ledger_tx, binding.session_id)
        if availability(ledger, ledger_tx, binding.session_id) in ("working", "away", "dead"):
            return None
    if state and name_key(binding.seat.participant) in state.subagent_names:
        return None
    # A turn that was given these has failed or been taken back, and another would fare no better.
    tried = (
        {(one.seat, one.index) for one in state.offered}
        if state and state.stage != "before_prompt"
        else set()
    )
    with journal.read() as tx:
        usable = routes.selected(facts.routes(tx), binding)
        mail = [one for one in mail_of(ledger, tx, binding) if one.may_wake(tx.now) and one.key not in tried]
    if not mail or not brake.allows(ledger, mail):
        return None
    return WakeTarget(binding, usable, mail, state is not None and state.phase == "interrupted")


def dispatch(
    ledger: Ledger, journal: Journal, chosen: Sequence[WakeTarget], seconds: float | None = None
) -> Delivery:
    """Wake these sessions, a few at a time and within `seconds`, and count the outcomes."""
    if not chosen:
        return NOBODY_WOKEN
    # A hook with nobody to wake should not pay for these.
    from concurrent.futures import ThreadPoolExecutor

    from square.delivery.transports import InterruptedCodex, transports

    available = transports(os.environ)
    send_timeout = ledger.timings.notify_delivery_wait_ms / 1000
    deadline = time.monotonic() + (max(_TIMEOUTS_PER_ROUND * send_timeout, 1) if seconds is None else seconds)

    def wake(target: WakeTarget) -> str:
        outcome = "not_capable"
        for route in target.routes:
            left = deadline - time.monotonic()
            if left < _SHORTEST_SEND_SECONDS:
                return "released"
            if route.kind in available and outcome in ("not_capable", "failed"):
                attempt = _Attempt(ledger, journal, target.binding, route)
                transport = available[route.kind]
                if route.kind == "codex-queue" and target.is_interrupted:
                    transport = InterruptedCodex(os.environ)
                outcome = attempt.make(transport, min(send_timeout, left))
        return outcome

    with ThreadPoolExecutor(_CONCURRENT_SENDS) as pool:
        count = Counter(pool.map(wake, chosen))
    tried = count["accepted"], count["failed"], count["unknown"]
    return Delivery(sum(tried), *tried, count["not_capable"])


class _Attempt:
    """One attempt to wake a session through one route."""

    def __init__(self, ledger: Ledger, journal: Journal, binding: Binding, route: Route) -> None:
        self._ledger = ledger
        self._journal = journal
        self._binding = binding
        self._route = route
        self._claim = os.urandom(8).hex()

    def make(self, transport: "Transport", timeout: float) -> Outcome:
        with self._ledger.journal.write() as tx:
            mail = self._still_eligible(tx)
            if not mail:
                return "released"
            # Twice the timeout, since a transport may have to look its agent up first.
            self._ledger.claim(tx, "host.wake", self._claim, self._claim, int(2000 * timeout) + 1000)
            number = 1 + max(one.wake.attempt if one.wake else 0 for one in mail)
            begun = Evidence("wake", "dispatching", self._binding.session_id, tx.now, number, self._claim)
            indexes = tuple(one.say.index for one in mail)
            host.record(tx, Attempted(self._binding.seat, indexes, begun))

        outcome, message = self._send(transport, mail, timeout)
        if outcome in ("accepted", "unknown"):
            brake.count(self._ledger, mail)
        with self._ledger.journal.write() as tx:
            self._ledger.release(tx, "host.wake", self._claim, self._claim)
            ended = replace(begun, outcome=outcome, at=tx.now, claim="", message=message)
            host.record(tx, Attempted(self._binding.seat, indexes, ended))
        return outcome

    def _still_eligible(self, ledger_tx: WriteTransaction) -> list[Mail]:
        seat = self._binding.seat
        binding = host.binding(ledger_tx, seat.location, seat.participant)
        if binding is None or binding.seat != seat or not routes.selected([self._route], binding):
            return []
        with self._journal.read() as tx:
            return [one for one in mail_of(self._ledger, tx, binding) if one.may_wake(tx.now)]

    def _send(self, transport: "Transport", mail: list[Mail], timeout: float) -> tuple[Outcome, str]:
        with self._journal.read() as tx:
            unseen = {one.say.index for one in mail_of(self._ledger, tx, self._binding) if not one.was_shown}
        mail = [one for one in mail if one.say.index in unseen]
        if not mail:
            return "released", "it was seen before the wake was sent"
        sent = transport.send(self._route.address, wording.wake_message(self._route.kind, mail), timeout)
        if sent.outcome != "gone":
            return sent.outcome, sent.message
        with suppress(*ACCESS_ERRORS), self._journal.write() as tx:
            facts.replace_routes(tx, [route for route in facts.routes(tx) if route != self._route])
        return "failed", sent.message
