"""Durable workflows. A rerun replays what has finished, and never repeats it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flowkit.authority.capabilities import Ceiling
from flowkit.authority.effects import Effects
from flowkit.definition.action import Action, Implementation, action
from flowkit.definition.callbacks import capture
from flowkit.definition.combinators import compute, done, each, fail, first_success, gather, quorum, race
from flowkit.definition.flow import Flow, PromptFlow, flow, prompt_flow
from flowkit.definition.limit import Limit
from flowkit.definition.nodes import FlowRuntime, Node, use_runtime
from flowkit.definition.patches import patched
from flowkit.definition.runtime import Step, Stream, step
from flowkit.definition.variables import Incidental
from flowkit.errors import (
    AnswerSentBack,
    Cancelled,
    DeclarationError,
    Defect,
    FlowError,
    HumanTaskFailed,
    IdentityConflict,
    NodeTimeout,
    PlanError,
    QuestionTimeout,
    Refused,
    RunNotFound,
    RunPruned,
    StepTimeout,
    Stuck,
    WaitTimeout,
)
from flowkit.fault import Fault
from flowkit.plan.graph import Graph
from flowkit.retry import InfraInterrupt, RetryAfter, RetryPolicy
from flowkit.runs.questions import Question
from flowkit.stall import Stall
from flowkit.values.custom import Codec
from flowkit.values.secret import Secret
from flowkit.waits.deferred import Deferred
from flowkit.waits.external_job import ExternalJob
from flowkit.waits.human import ask, ask_json, confirm, select
from flowkit.waits.poll import Checked, Poll
from flowkit.waits.queue import Queue
from flowkit.waits.signals import receive, wait_for
from flowkit.waits.time import park, sleep
from projections.flows import ErrorRecord, Run, Status

if TYPE_CHECKING:
    from flowkit.engine.engine import Engine
    from flowkit.engine.handle import Handle
    from flowkit.engine.observing.observer import Observer
    from flowkit.engine.observing.reports import AttemptReport, RunReport
    from flowkit.engine.schedule_handle import ScheduleHandle
    from flowkit.engine.selection import Selection
    from flowkit.engine.sweeping import sweep
    from flowkit.runs.admission import id_for_key
    from flowkit.runs.adopting import AdoptionReport
    from flowkit.runs.backfills import Backfill
    from flowkit.runs.bulk import BulkReport
    from flowkit.runs.erasing import EraseReport
    from flowkit.runs.pruning import PruneReport, prune
    from flowkit.runs.schedules import ScheduleView, SkippedTimes
    from flowkit.runs.stats import LiveWorker, SlotLine, Stats
    from flowkit.runs.streams import StreamItem
    from flowkit.runs.views import Outcome, StepView
    from flowkit.workspace import CachePolicy, Files

# These are imported on first use, so that a program that only declares flows starts sooner.
_LAZY = {
    "AttemptReport": "flowkit.engine.observing.reports",
    "AdoptionReport": "flowkit.runs.adopting",
    "Backfill": "flowkit.runs.backfills",
    "BulkReport": "flowkit.runs.bulk",
    "CachePolicy": "flowkit.workspace",
    "Engine": "flowkit.engine.engine",
    "EraseReport": "flowkit.runs.erasing",
    "Files": "flowkit.workspace",
    "Handle": "flowkit.engine.handle",
    "LiveWorker": "flowkit.runs.stats",
    "Observer": "flowkit.engine.observing.observer",
    "Outcome": "flowkit.runs.views",
    "PruneReport": "flowkit.runs.pruning",
    "RunReport": "flowkit.engine.observing.reports",
    "ScheduleHandle": "flowkit.engine.schedule_handle",
    "ScheduleView": "flowkit.runs.schedules",
    "Selection": "flowkit.engine.selection",
    "SkippedTimes": "flowkit.runs.schedules",
    "SlotLine": "flowkit.runs.stats",
    "Stats": "flowkit.runs.stats",
    "StepView": "flowkit.runs.views",
    "StreamItem": "flowkit.runs.streams",
    "id_for_key": "flowkit.runs.admission",
    "prune": "flowkit.runs.pruning",
    "sweep": "flowkit.engine.sweeping",
}

__all__ = [
    "Action",
    "AdoptionReport",
    "AnswerSentBack",
    "AttemptReport",
    "Backfill",
    "BulkReport",
    "CachePolicy",
    "Cancelled",
    "Ceiling",
    "Checked",
    "Codec",
    "DeclarationError",
    "Defect",
    "Deferred",
    "Effects",
    "Engine",
    "EraseReport",
    "ErrorRecord",
    "ExternalJob",
    "Fault",
    "Files",
    "Flow",
    "FlowError",
    "FlowRuntime",
    "Graph",
    "Handle",
    "HumanTaskFailed",
    "IdentityConflict",
    "Implementation",
    "Incidental",
    "InfraInterrupt",
    "Limit",
    "LiveWorker",
    "Node",
    "NodeTimeout",
    "Observer",
    "Outcome",
    "PlanError",
    "Poll",
    "PromptFlow",
    "PruneReport",
    "Question",
    "QuestionTimeout",
    "Queue",
    "Refused",
    "RetryAfter",
    "RetryPolicy",
    "Run",
    "RunNotFound",
    "RunPruned",
    "RunReport",
    "ScheduleHandle",
    "ScheduleView",
    "Secret",
    "Selection",
    "SkippedTimes",
    "SlotLine",
    "Stall",
    "Stats",
    "Status",
    "Step",
    "StepTimeout",
    "StepView",
    "Stream",
    "StreamItem",
    "Stuck",
    "WaitTimeout",
    "action",
    "ask",
    "ask_json",
    "capture",
    "compute",
    "confirm",
    "done",
    "each",
    "fail",
    "first_success",
    "flow",
    "gather",
    "id_for_key",
    "park",
    "patched",
    "prompt_flow",
    "prune",
    "quorum",
    "race",
    "receive",
    "select",
    "sleep",
    "step",
    "sweep",
    "use_runtime",
    "wait_for",
]

if not TYPE_CHECKING:  # Otherwise a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'flowkit' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]
