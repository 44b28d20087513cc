"""Steps whose turn is one transaction: waits, transactional actions, and children."""

from contextvars import copy_context
from typing import Any

import msgspec

from flowkit.definition.action import Action
from flowkit.definition.flow import Flow
from flowkit.definition.runtime import FailAfterAppending, Suspend, step_in_progress
from flowkit.engine.derived_values import recorded_values, stored_variables
from flowkit.engine.steps.call import result_codec
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.failures import failure_events
from flowkit.engine.steps.phases import StopReason
from flowkit.engine.steps.task import StepTask
from flowkit.errors import Cancelled
from flowkit.runs import repair
from flowkit.runs.admission import Request, admit, declared_id, link
from flowkit.runs.deadlocks import refuse_deadlock
from flowkit.runs.lookup import existing
from flowkit.runs.topics import ending_topic
from flowkit.values.error_classes import preferring
from flowkit.values.failures import as_failure, rebuild_error
from flowkit.values.masking import any_revealed, masked, refuse_secret
from journal import Event, WriteTransaction
from journal.errors import StorageFailed
from projections.flows import Status, runs
from projections.flows import events as e


class TransactionalStep(StepTask):
    """Its code, its events and its settlement share a commit, so they happen exactly once."""

    async def take_turn(self) -> None:
        call, record = self.call, self.call.record
        if self._reporter and not (call.is_child or call.target.built_in):
            self.enter_code(record.attempt if record else 1, resumed=bool(record and record.unsettled))
        variables = copy_context()  # A commit has the context of whichever run asked for it first.
        turn = self._run.writer.transact(lambda tx: variables.run(self._turn_in, tx))
        context = await self.outcome_of(turn)
        if context is None:
            self.state.stop_reason = self.state.stop_reason or StopReason.RUN_STOPPING
            return
        context.close()
        if context.after_commits:
            # The walk must hear of outcomes in the log's order, so the step does not wait for these.
            where = {"run": self._run.id, "step": self.call.name}
            self._services.after_commit(context.after_commits, self.call.cell.new_context(), **where)

    def perform(self, context: StepContext) -> object:
        """Do the step's work in the context's transaction, and return its result or raise."""
        assert isinstance(self.call.target, Action)
        step_in_progress.set(context)
        return self.call.invoke(self._services.registry.code_of(self.call.target))

    def _turn_in(self, tx: WriteTransaction) -> StepContext | None:
        call, record, stream = self.call, self.call.record, e.stream_of(self._run.id)
        waited = record is not None and record.wait is not None and record.wait.reason != "backoff"
        if self.state.stop_reason or (self._run.forbids_new_work and not (waited and call.is_child)):
            return None
        attempt = record.attempt if record else 1
        started_at = record.started_at if record and record.status != "reopened" else tx.now
        if not waited:
            tx.append(stream, call.started(attempt))
        context = StepContext(call, attempt, started_at, tx=tx)
        context.waited, context.woken = waited, bool(waited and record and record.woken)
        try:
            outcome = tx.isolated(lambda _: copy_context().run(self._outcome_in, context))
        except StorageFailed:
            raise
        except Exception as error:
            outcome, context.after_commits = error, ()
            context.streams = None  # Its items are rolled back with the rest.
        events: list[Event]
        if isinstance(outcome, Suspend):
            detail = masked(outcome.detail, url_passwords=False)
            events = [
                e.StepWaiting(call.address, call.name, outcome.reason, outcome.until, outcome.topic, detail)
            ]
        elif isinstance(outcome, Exception):
            events = failure_events(call, outcome, attempt, started_at, tx.now)
        else:
            events = [e.StepCompleted(call.address, outcome)]
        if record and record.registered and not (isinstance(outcome, Suspend) and outcome.topic):
            events.insert(0, e.StepReleased(call.address))
        tx.append(stream, *events)
        return context

    def _outcome_in(self, context: StepContext) -> msgspec.Raw | Exception:
        """Return the result, or an exception that must not undo what was appended."""
        call, position = self.call, context.tx.position
        outcome: msgspec.Raw | Exception
        try:
            outcome = call.store(self.perform(context))
        except Suspend as suspension:
            outcome = suspension
        except FailAfterAppending as failure:
            outcome = failure.error
        except (SystemExit, KeyboardInterrupt) as error:
            raise as_failure(error) from error
        if context.streams is not None:
            context.streams.close()
        # What a wait or a child appends comes from its input, which has been checked.
        if any_revealed() and not (call.is_child or call.target.built_in):
            for envelope in context.tx.envelopes(after=position):
                what, recorded = f"an event of {call.name}", recorded_values(self._run.history)
                refuse_secret(f"{envelope.stream} {envelope.data}", what, recorded=recorded)
        return outcome


class ChildStep(TransactionalStep):
    """Starts or joins another run, and unless that is detached, waits for it."""

    def perform(self, context: StepContext) -> Any:
        call, tx, record = self.call, context.tx, self.call.record
        is_awaited = call.node.via != "detached"
        child = (record and record.child) or declared_id(call.target, call.arguments) or call.invocation_key
        if not context.waited:
            known = admit(tx, self._request(child, is_known=bool(record and record.child)))
            # A child with a key may go on for others, and its parent's end must not wait for that.
            is_own = is_awaited and not (isinstance(call.target, Flow) and call.target.idempotency_key)
            has_undo = is_own and call.cell.is_wanted_by_undo()
            link(tx, self._run.id, child, awaited=is_awaited, step=call.address, has_undo=has_undo)
            # The parent is being retried, and this is the child that had failed or was stopped with it.
            if record and record.child and known and known.status in (Status.FAILED, Status.CANCELLED):
                repair.retry(tx, child, repeat=record.consent or (), strict=record.consent is not None)
            if is_awaited and (known or call.target.limits):
                refuse_deadlock(tx, self._run.id, child)
        if not is_awaited:
            return child
        match runs.outcome(tx, existing(tx, child)):
            case e.RunCompleted(value):
                return result_codec(call.node).recall(value, f"the result of {call.name}")
            case e.RunFailed(error):
                raise FailAfterAppending(preferring(call.target.error_classes, rebuild_error, error))
            case e.RunCancelled():
                raise FailAfterAppending(Cancelled(f"run {child!r} of {call.name} was cancelled"))
        raise Suspend("child", topic=ending_topic(child), detail=child)

    def _request(self, child: str, *, is_known: bool) -> Request:
        """A child that this step has had before is its own, whatever the variables are now."""
        call, propagation = self.call, self._services.registry.variables
        variables = stored_variables(propagation, context := call.cell.new_context(), self._run.history)
        return Request(
            child,
            call.target,
            call.arguments,
            call.ceiling,
            parent=self._run.id,
            priority=call.priority,
            variables=variables,
            context=propagation.restore(variables) if variables else None,
            make_headers=self._services.observers.header_maker(context),
            significant={} if is_known else propagation.significant(variables),
        )
