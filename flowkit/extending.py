"""For libraries that add waits, questions and triggers of their own, as `square.flows` does.

A wait is a function that runs in a write transaction, and returns or raises `Suspend`. `wait_action`
makes it an action, and `wake` has it called again. `pose` makes such a function a question, and
`answer` takes a reply that arrived by another way than `Engine.answer`. `find_open` gives it the
question that a token addresses.

A `ClosureCall` makes a step of work that another library hands over, wherever `can_run_nodes()`.
`outside_commit()` is for an action that commits a record of its result in another database.
"""

from flowkit.definition.action import ActionOptions
from flowkit.definition.built_in import wait_action
from flowkit.definition.closures import ClosureCall, can_run_nodes
from flowkit.definition.declaration import Declaration
from flowkit.definition.runtime import Suspend
from flowkit.engine.observing.observer import Instrumentation
from flowkit.engine.steps.context import outside_commit
from flowkit.engine.steps.outside import OutsideCommit
from flowkit.engine.worker.triggers import Starter, Trigger
from flowkit.runs.admission import MAX_ID_CHARACTERS, id_for_key
from flowkit.runs.questions import answer, find_open, is_open, plain_answer, send_back
from flowkit.runs.tokens import Token
from flowkit.runs.transitions import wake
from flowkit.values.codec import ValueCodec
from flowkit.waits.human import Request, pose, unpack

__all__ = [
    "MAX_ID_CHARACTERS",
    "ActionOptions",
    "ClosureCall",
    "Declaration",
    "Instrumentation",
    "OutsideCommit",
    "Request",
    "Starter",
    "Suspend",
    "Token",
    "Trigger",
    "ValueCodec",
    "answer",
    "can_run_nodes",
    "find_open",
    "id_for_key",
    "is_open",
    "outside_commit",
    "plain_answer",
    "pose",
    "send_back",
    "unpack",
    "wait_action",
    "wake",
]
