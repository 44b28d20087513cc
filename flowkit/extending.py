"""For libraries that add waits, questions and triggers of their own, as `square.flows` does.

A wait is a function that runs in a write transaction, and returns or raises `Suspend`. `wait_action`
makes it an action, and `wake` has it called again. `pose` makes such a function a question, and
`answer` takes a reply that arrived by another way than `Engine.answer`. `find_open` gives it the
question that a token addresses.
"""

from flowkit.definition.built_in import wait_action
from flowkit.definition.declaration import Declaration
from flowkit.definition.runtime import Suspend
from flowkit.engine.worker.triggers import Starter, Trigger
from flowkit.runs.admission import MAX_ID_CHARACTERS, id_for_key
from flowkit.runs.questions import answer, find_open, is_open, plain_answer, send_back
from flowkit.runs.transitions import wake
from flowkit.values.codec import ValueCodec
from flowkit.waits.human import Request, pose, unpack

__all__ = [
    "MAX_ID_CHARACTERS",
    "Declaration",
    "Request",
    "Starter",
    "Suspend",
    "Trigger",
    "ValueCodec",
    "answer",
    "find_open",
    "id_for_key",
    "is_open",
    "plain_answer",
    "pose",
    "send_back",
    "unpack",
    "wait_action",
    "wake",
]
