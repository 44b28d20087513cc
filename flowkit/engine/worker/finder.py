"""What a worker should take up next: runs that are due, runs that others have declined, and triggers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from itertools import islice
from typing import NamedTuple

from flowkit.engine.execution.execution import RunExecution
from flowkit.engine.logs import log
from flowkit.engine.registry import Registry
from flowkit.engine.settings import Settings
from flowkit.engine.worker.peers import Offer, Peers
from flowkit.engine.worker.triggers import Trigger
from journal import Transaction
from journal.common.durations import backoff
from projections.flows import Run, runs, slots
from projections.flows.runs import Ready

_FIRST_PAUSE_MS = 500
_LONGEST_PAUSE_MS = 30_000


class Due(NamedTuple):
    """What a worker should take up now."""

    runs: list[str]
    triggers: list[Trigger]


class WorkFinder:
    """Reads what is due among the flows that this worker knows. It writes nothing, and claims nothing."""

    def __init__(self, registry: Registry, settings: Settings, triggers: list[Trigger], peers: Peers) -> None:
        self.triggers = triggers
        self.next_due: int | None = None
        """When a parked run or a trigger is next due, or a rate has room, as of the last look."""
        self.has_backlog = False
        """Whether the last look may have left runs that are ready, for want of room."""
        self._registry = registry
        self._settings = settings
        self._peers = peers
        self._declined: dict[str, tuple[int, int]] = {}
        """For each run that this code does not fit, its round and when it had last been resumed."""
        self._declined_through = 0
        self._broken: dict[int, tuple[int, int]] = {}
        """By the `id` of each trigger that last raised: how often in a row, and when to try it again."""

    @property
    def pools(self) -> frozenset[str]:
        if self._settings.serves_every_pool:
            return self._settings.pools | {each.pool for each in self._registry.runnable()}
        return self._settings.pools

    @property
    def offer(self) -> Offer:
        most, limits = self._settings.max_runs, self._settings.pool_limits
        return Offer(
            frozenset(self._known()), {pool: min(most, limits.get(pool, most)) for pool in self.pools}
        )

    def due(self, tx: Transaction, room: int, owned: Mapping[str, RunExecution], held: Set[str]) -> Due:
        """Return the triggers that are due, and up to `room` runs, by priority and then by their wait."""
        known, limits = self._known(), self._settings.pool_limits
        owned_by_pool = Counter(each.claim.pool for each in owned.values()) if limits else Counter()
        found: list[Ready] = []
        times = [slots.next_due(tx)]
        for pool in self.pools:
            most = max(0, min(room, limits[pool] - owned_by_pool[pool])) if pool in limits else room
            flows = (flow for flow in runs.due_flows(tx, pool) if flow in known)
            next_up = [runs.next_up(tx, pool, flow, most + len(held)) for flow in flows]
            times += (each.next_due for each in next_up)
            found += sorted(run for each in next_up for run in each.ready if run.id not in held)[:most]
        found = sorted(run for run in found if run.id not in owned)[:room]
        self.has_backlog = len(found) == room
        ready = [run.id for run in self._peers.share(found, len(owned))]
        ready += islice((id for id in self._untried(tx, known) if id not in owned), room - len(ready))
        triggers = [
            (due_at, each) for each in self.triggers if (due_at := self._due_at(each, tx)) is not None
        ]
        times += (due_at for due_at, _ in triggers)
        self.next_due = min((at for at in times if at is not None and at > tx.now), default=None)
        return Due(list(dict.fromkeys(ready)), [each for due_at, each in triggers if due_at <= tx.now])

    def serves(self, pool: str, flow: str) -> bool:
        return pool in self.pools and flow in self._known()

    def note_outcome(self, trigger: Trigger, error: BaseException | None, now: int) -> None:
        """Leave a trigger that has raised alone for a while, so that it neither spins nor fills the log."""
        failures, _ = self._broken.pop(id(trigger), (0, 0))
        if error is not None:
            log("error", "a trigger failed", trigger=type(trigger).__name__, error=repr(error))
            pause = backoff(_FIRST_PAUSE_MS, failures + 1, longest=_LONGEST_PAUSE_MS)
            self._broken[id(trigger)] = failures + 1, now + round(pause)

    def decline(self, id: str, round: int, resumed: int) -> None:
        """Leave a run to other code, until it is resumed or reaches another round."""
        self._declined[id] = round, resumed

    def reconsider(self) -> None:
        """Try the declined runs again, since the code has changed."""
        self._declined, self._declined_through = {}, 0

    def may_match(self, run: Run) -> bool:
        """Whether this worker has yet to try its own code on a run whose plan has changed."""
        return self._settings.is_worker and self._is_untried(run, self._known())

    def _due_at(self, trigger: Trigger, tx: Transaction) -> int | None:
        if (again := self._broken.get(id(trigger), (0, 0))[1]) > tx.now:
            return again
        try:
            return trigger.due_at(tx)
        except (Exception, SystemExit) as error:
            self.note_outcome(trigger, error, tx.now)
            return self._broken[id(trigger)][1]

    def _known(self) -> set[str]:
        return {each.name for each in self._registry.runnable()}

    def _is_untried(self, run: Run, known: set[str]) -> bool:
        is_ours = run.round_flow in known and run.pool in self.pools
        return is_ours and self._declined.get(run.id) != (run.round, run.resumed)

    def _untried(self, tx: Transaction, known: set[str]) -> Iterator[str]:
        # The mark never passes an untried run, so one whose claim fails is found again.
        passing = True
        for run in runs.plan_changed_after(tx, self._declined_through):
            if self._is_untried(run, known):
                passing = False
                yield run.id
            elif passing:
                self._declined_through = run.nudged
