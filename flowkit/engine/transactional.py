"""Steps whose turn is one transaction: waits, transactional actions, and children."""

import contextvars
from typing import Any

import msgspec

from flowkit.definition.action import Action
from flowkit.definition.runtime import FailAfterAppending, Suspend, step_in_progress
from flowkit.engine.context import StepContext
from flowkit.engine.step import StepRun, result_codec
from flowkit.errors import Cancelled
from flowkit.runs import repair
from flowkit.runs.admission import Request, admit, declared_id, link
from flowkit.runs.waking import ending_topic, existing
from flowkit.values.failures import rebuild_error
from flowkit.values.masking import any_revealed, masked, refuse_secret
from flowkit.values.recorded import recorded_values
from journal import Event, WriteTransaction
from journal.errors import StorageFailed
from projections.flows import Status, runs
from projections.flows import events as e


class TransactionalStep(StepRun):
    """Its code, its events and its settlement share a commit, so they happen exactly once."""

    async def take_turn(self) -> None:
        if await self.drive.ledger.transact(self._check) and self.context is not None:
            self.context.close()
            if self.context.afterwards:
                # The walk must hear of outcomes in the log's order, so the step does not wait for these.
                self.drive.worker.after_commit(
                    self.context.afterwards, execution=self.drive.id, step=self.name
                )

    def perform(self, context: StepContext) -> object:
        assert isinstance(self.target, Action)
        code = self.drive.worker.catalog.code_of(self.target)
        assert code is not None
        step_in_progress.set(context)
        return self.target.contract.invoke(code, self.target.contract.fresh(self.arguments))

    def _check(self, tx: WriteTransaction) -> bool:
        record, stream = self.record, e.stream_of(self.drive.id)
        waited = record is not None and record.wait is not None and record.wait.reason != "backoff"
        if self.stopping or (self.drive.is_being_cancelled() and not (waited and self.is_child)):
            self.stopping = True
            return False
        attempt = record.attempt if record else 1
        started_at = record.started_at if record and record.status != "reopened" else tx.now
        if not waited:
            tx.append(stream, self.started(attempt))
        context = self.context = StepContext(self, attempt, started_at, tx)
        context.waited, context.woken = waited, bool(waited and record and record.woken)
        try:
            outcome = tx.isolated(lambda _: contextvars.Context().run(self._call, context))
        except StorageFailed:
            raise
        except Exception as error:
            outcome, context.afterwards = error, ()
        events: list[Event]
        if isinstance(outcome, Suspend):
            events = [
                e.StepWaiting(
                    self.address,
                    self.name,
                    outcome.reason,
                    outcome.until,
                    outcome.topic,
                    masked(outcome.detail, url_passwords=False),
                )
            ]
        elif isinstance(outcome, Exception):
            events = self.failure(outcome, attempt, started_at, tx.now)
        else:
            events = [e.StepCompleted(self.address, outcome)]
        if record and record.registered and not (isinstance(outcome, Suspend) and outcome.topic):
            events.insert(0, e.StepReleased(self.address))
        tx.append(stream, *events)
        return True

    def _call(self, context: StepContext) -> msgspec.Raw | Exception:
        """Return the result, or an exception that must not undo what was appended."""
        position = context.tx.position
        outcome: msgspec.Raw | Exception
        try:
            outcome = self.store(self.perform(context))
        except Suspend as suspension:
            outcome = suspension
        except FailAfterAppending as failure:
            outcome = failure.error
        # What a wait or a child appends comes from its input, which has been checked.
        if any_revealed() and not (self.is_child or self.target.built_in):
            for envelope in context.tx.envelopes(after=position):
                what, recorded = f"an event of {self.name}", recorded_values(self.drive.history)
                refuse_secret(f"{envelope.stream} {envelope.data}", what, recorded=recorded)
        return outcome


class ChildStep(TransactionalStep):
    """Starts or joins another run, and unless that is detached, waits for it."""

    def perform(self, context: StepContext) -> Any:
        tx, record = context.tx, self.record
        awaited = self.call.via != "detached"
        child = (record and record.child) or declared_id(self.target, self.arguments) or self.invocation_key
        if not context.waited:
            known = admit(tx, Request(child, self.target, self.arguments, self.ceiling, parent=self.drive.id))
            link(tx, self.drive.id, child, awaited=awaited, step=self.address)
            # The parent is being retried, and this is the child that had failed or was stopped with it.
            if record and record.child and known and known.status in (Status.FAILED, Status.CANCELLED):
                repair.retry(tx, child)
        if not awaited:
            return child
        match runs.outcome(tx, existing(tx, child)):
            case e.RunCompleted(value):
                return result_codec(self.call).decode(value, f"the result of {self.name}")
            case e.RunFailed(error):
                raise FailAfterAppending(rebuild_error(error))
            case e.RunCancelled():
                raise FailAfterAppending(Cancelled(f"run {child!r} of {self.name} was cancelled"))
        raise Suspend("child", topic=ending_topic(child), detail=child)
