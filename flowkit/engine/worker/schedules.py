"""Cron schedules. A schedule's stream says how far it has got, so every time is taken once."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from flowkit.definition.declaration import Declaration
from flowkit.definition.nodes import Call, Node
from flowkit.definition.references import Known
from flowkit.engine.logs import log
from flowkit.engine.worker.triggers import Starter
from flowkit.errors import DeclarationError
from flowkit.values.masking import refuse_secret
from journal import Journal, Transaction, WriteTransaction
from journal.common.names import name_fault
from journal.errors import StorageFailed
from projections.flows.events import ScheduleAdvanced

MAX_NAME_CHARACTERS = 200
LATE_MS = 60_000
"""How late a time must be to count as missed."""

_TIMES_PER_COMMIT = 500
_CORRECTION_MS = 3 * 3_600_000
"""A clock that goes back further than this was wrong before, and is not waited for."""


class Schedule:
    """A trigger. Clock changes follow Debian's cron: a time that is skipped or repeated gets one run."""

    topics = ()

    def __init__(
        self, name: str, node: Node[Any] | Callable[[datetime], Node[Any]], cron: str, tz: str, missed: str
    ) -> None:
        if fault := name_fault(name, "a schedule's name", MAX_NAME_CHARACTERS):
            raise DeclarationError(fault)
        if missed not in ("latest", "all", "skip"):
            raise DeclarationError(f"missed is 'latest', 'all' or 'skip', not {missed!r}")
        try:
            self._zone = ZoneInfo(tz)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise DeclarationError(f"{tz!r} is not a time zone: name one like 'America/New_York'") from None
        try:
            CronSim(cron, datetime.now(UTC))
        except CronSimError as error:
            raise DeclarationError(
                f"{cron!r} is not a cron expression ({error}): write it like '30 2 * * *'"
            ) from None
        self.name, self._cron, self._tz, self._missed = name, " ".join(cron.split()), tz, missed
        self._stream = f"schedule/{name}"
        self._corrected_at: int | None = None
        self._node_for: Callable[[datetime], Node[Any]] = (lambda _: node) if isinstance(node, Node) else node
        sample = (
            None
            if isinstance(node, Declaration) and not node.contract.signature.parameters
            else self._node_for(datetime.now(self._zone))
        )
        if not isinstance(sample, Call):
            raise DeclarationError(
                f"a schedule starts one call of a flow or an action, as in `report()`, not {node!r}"
            )
        for argument in sample.arguments.values():
            if isinstance(argument, Known):
                refuse_secret(argument.data, f"the schedule {name}")
        self.flows = (sample.target,)

    def prepare(self, journal: Journal) -> None:
        with journal.write() as tx:
            last = self._last(tx)
            if last is None or (last.cron, last.tz) != (self._cron, self._tz):
                self._advance(tx, tx.now)

    def due_at(self, tx: Transaction) -> int | None:
        return next(self._times(tx), None)

    def fire(self, tx: WriteTransaction, start: Starter) -> Callable[[Journal], None] | None:
        passed = list(islice(takewhile(lambda at: at <= tx.now, self._times(tx)), _TIMES_PER_COMMIT + 1))
        taken = passed[:_TIMES_PER_COMMIT]
        failures: dict[str, str] = {}
        for at in taken:
            is_latest = self._missed == "latest" and at == passed[-1]
            if self._missed == "all" or is_latest or tx.now - at <= LATE_MS:
                moment = datetime.fromtimestamp(at / 1000, self._zone)
                id = f"{self.name}@{moment.isoformat()}"
                try:
                    start(self._node_for(moment), id=id, labels={"schedule": self.name})
                except (Exception, SystemExit) as error:
                    if isinstance(error, StorageFailed):
                        raise
                    failures[id] = repr(error)
        if taken:
            self._advance(tx, taken[-1])
            self._corrected_at = None

        def log_failures(_: Journal) -> None:
            for id, error in failures.items():
                log(
                    "error", "a scheduled run could not be started, and is skipped", execution=id, error=error
                )

        return log_failures if failures else None

    def _advance(self, tx: WriteTransaction, through: int) -> None:
        tx.append(self._stream, ScheduleAdvanced(self._cron, self._tz, through))

    def _last(self, tx: Transaction) -> ScheduleAdvanced | None:
        record = tx.event(self._stream, tx.version(self._stream))
        return record.event if record and isinstance(record.event, ScheduleAdvanced) else None

    def _counted_from(self, through: int, now: int) -> int:
        # Kept in memory: written down, two workers whose clocks differ would correct each other for ever.
        if through - now <= _CORRECTION_MS:
            self._corrected_at = None
        elif self._corrected_at is None:
            self._corrected_at = now
        return through if self._corrected_at is None else self._corrected_at

    def _times(self, tx: Transaction) -> Iterator[int]:
        """Yield the times still to be taken. There are none once a newer worker has changed the schedule."""
        last = self._last(tx)
        if last is not None and (last.cron, last.tz) == (self._cron, self._tz):
            through = self._counted_from(last.through, tx.now)
            for moment in CronSim(self._cron, datetime.fromtimestamp(through / 1000, self._zone)):
                if (at := round(moment.timestamp() * 1000)) > through:
                    yield (through := at)
