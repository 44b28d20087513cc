"""Which session has a name.

A *binding* gives a name to one session for one stay, which is the time from a join to the next done. It
lapses by itself when the name leaves, is taken over or its square is rebuilt, whether or not anyone
told the ledger.

The square is written first: a session joins, which is harmless to repeat, and then binds the stay. If two
race, the ledger's write lock picks one. A crash between the steps leaves a name that nobody has, and the
next session to act under it gets it.
"""

from journal import Journal, Transaction, WriteTransaction
from projections import host
from projections import square as facts
from projections.host.events import Bound, Unbound
from projections.host.model import Binding, Ending, Seat
from projections.square.model import ActivityFilter, ParticipantFact, Route, name_key
from square.delivery import routes
from square.delivery.ledger import Ledger, canonical, session_topic
from square.delivery.session import Session
from square.delivery.state import availability, read_state, state_of
from square.errors import Code, SquareError, quoted
from square.reading import agents


def is_in_force(tx: Transaction, binding: Binding) -> bool:
    """Return whether a binding has not ended, and is for its participant's present stay."""
    fact = facts.participant(tx, binding.seat.participant)
    is_standing = fact is not None and fact.joined and agents.stay_of(tx, fact) == binding.seat.stay
    return is_standing and binding.ended is None


def own_bindings(ledger_tx: Transaction, session_id: str, *, ended: Ending | None = None) -> list[Binding]:
    """Return a session's open bindings, or those with this ending. Its subagents' are left out."""
    state = state_of(ledger_tx, session_id)
    lent = state.subagent_names if state else ()
    bindings = host.bindings_of(ledger_tx, session_id)
    return [one for one in bindings if one.ended == ended and name_key(one.seat.participant) not in lent]


def unbind(ledger: Ledger, binding: Binding, ending: Ending) -> None:
    """End a binding, unless another has taken its place."""
    with ledger.journal.write() as tx:
        current = host.binding(tx, binding.seat.location, binding.seat.participant)
        if current is not None and (current.seat, current.epoch) == (binding.seat, binding.epoch):
            host.record(tx, Unbound(binding.seat, ending))
            tx.ring(session_topic(binding.session_id))


class SessionNames:
    """The names that one session has in one square. It checks, takes, renews and gives them up."""

    def __init__(self, ledger: Ledger, session: Session, journal: Journal) -> None:
        self.session = session
        self.ledger = ledger
        self._journal = journal
        self._location = canonical(journal.location)

    def bindings(self) -> list[Binding]:
        """Return the bindings of the names that the session itself has here."""
        with self.ledger.journal.read() as ledger_tx, self._journal.read() as tx:
            own = own_bindings(ledger_tx, self.session.id)
            return [one for one in own if one.seat.location == self._location and is_in_force(tx, one)]

    def is_own(self, name: str) -> bool:
        """Return whether the session itself has a name here, and not one of its subagents."""
        return any(name_key(one.seat.participant) == name_key(name) for one in self.bindings())

    def has_background_catch(self, name: str) -> bool:
        """Return whether the turn has already gone on without the waiting catch that is about to begin."""
        state = read_state(self.ledger, self.session.id)
        return state is not None and state.has_background_catch and self.is_own(name)

    def latest(self, name: str) -> Binding | None:
        """Return a name's latest binding, whoever's it is and whether or not it is in force."""
        with self.ledger.journal.read() as tx:
            return host.binding(tx, self._location, name)

    def check(self, tx: Transaction, name: str, code: Code = "already_joined") -> None:
        """Refuse a name that another session has."""
        owner = self.latest(name)
        if owner is not None and self._is_rival(tx, owner):
            raise _owned_by_another(owner, code)

    def is_anothers(self, name: str) -> bool:
        """Return whether another session has a name, or the one that started this one has had it last."""
        owner = self.latest(name)
        with self._journal.read() as tx:
            return owner is not None and (owner.session_id in self.session.outer or self._is_rival(tx, owner))

    def bind(self, name: str, *, takeover: bool = False) -> None:
        """Take a standing name that no session has, or renew its binding, and publish its route."""
        binding, is_new = self.latest(name), False
        with self._journal.read() as tx:
            is_ours = (
                binding is not None and binding.session_id == self.session.id and is_in_force(tx, binding)
            )
            fact = facts.participant(tx, name)
        if fact is None or not fact.joined:
            return
        if binding is None or not is_ours or binding.updated_at <= tx.now - routes.FRESH_MS:
            with self.ledger.journal.write() as ledger_tx:
                binding, is_new = self._claim(ledger_tx, name, takeover), not is_ours
        if binding is not None:
            self._publish(binding, is_new=is_new, takeover=takeover)

    def drop_routes(self, tx: WriteTransaction, name: str) -> None:
        """Withdraw a name's routes, in the transaction in which it leaves."""
        facts.replace_routes(tx, routes.without(facts.routes(tx), name, self._location))

    def unbind(self, name: str) -> None:
        """Give up a name that has left."""
        binding = self.latest(name)
        with self._journal.read() as tx:
            is_over = binding is not None and not is_in_force(tx, binding)
        if binding is not None and is_over:
            unbind(self.ledger, binding, "left")

    def _is_rival(self, tx: Transaction, owner: Binding) -> bool:
        if owner.session_id == self.session.id or not is_in_force(tx, owner):
            return False
        with self.ledger.journal.read() as ledger_tx:
            return availability(self.ledger, ledger_tx, owner.session_id) != "dead"

    def _claim(self, ledger_tx: WriteTransaction, name: str, takeover: bool) -> Binding | None:
        old = host.binding(ledger_tx, self._location, name)
        takeover = takeover or (
            old is not None and availability(self.ledger, ledger_tx, old.session_id) == "dead"
        )
        with self._journal.read() as tx:
            fact = facts.participant(tx, name)
            if fact is None or not fact.joined:
                return None
            seat = Seat(self._location, fact.name, agents.stay_of(tx, fact))
            is_held = old is not None and is_in_force(tx, old)
            succeeds = old is not None and (old.ended == "retired" or (takeover and old.ended is None))
            inherits = old is not None and succeeds and _is_this_or_previous_stay(tx, fact, old)

        epoch, after, cancelled = 1 + (old.epoch if old else 0), fact.last_join_index, -1
        if old is not None and is_held and old.session_id == self.session.id:
            epoch, after, cancelled = old.epoch, old.after, old.cancelled_through
        elif old is not None and is_held and not takeover:
            raise _owned_by_another(old, "already_joined")
        elif old is not None and inherits:
            after = old.after  # The name never chose to leave, so its mail from before is still due.

        new = Binding(seat, self.session.id, self.session.channel, epoch, ledger_tx.now, after, cancelled)
        self.ledger.clear_expired(ledger_tx)
        host.record(ledger_tx, Bound(new))
        ledger_tx.ring(*(session_topic(one.session_id) for one in (old, new) if one is not None))
        return new

    def _publish(self, binding: Binding, *, is_new: bool, takeover: bool) -> None:
        def revised(tx: Transaction) -> list[Route] | None:
            old = new = facts.routes(tx)
            if is_new:
                new = routes.without(old, binding.seat.participant, None if takeover else self._location)
            route = routes.route_to(self.session, binding, tx.now)
            if route is not None and not routes.has_rival(new, route):
                new = routes.published(new, route)
            return new if new != old and is_in_force(tx, binding) else None

        name = binding.seat.participant
        with self._journal.read() as tx:
            if revised(tx) is None and agents.mark_of(tx, name) == "here":
                return
        with self._journal.write() as tx:
            if is_in_force(tx, binding):
                agents.put_mark(tx, name, binding.seat.stay, "here")
            if (new := revised(tx)) is not None:
                facts.replace_routes(tx, new)


def _is_this_or_previous_stay(tx: Transaction, fact: ParticipantFact, old: Binding) -> bool:
    """Return whether a binding was for a participant's present stay, or for the one just before it."""
    joins = ActivityFilter(kinds=["join"], actors=[fact.name])
    stays = [
        agents.stay_from(tx, join) for join in facts.activity_heads(tx, joins, newest=True, limit=2).items
    ]
    return old.seat.stay in stays


def _owned_by_another(owner: Binding, code: Code) -> SquareError:
    return SquareError(
        code,
        f"@{owner.seat.participant} belongs to another session ({owner.channel} {quoted(owner.session_id)}): "
        "choose another name, or take this one over if that session is gone",
        {"reason": "owned_by_another_session"},
    )
