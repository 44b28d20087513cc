"""Describing the events of flows and squares in sentences, from their stored JSON alone."""

import re
from collections import OrderedDict
from datetime import tzinfo
from typing import Any

import msgspec

from journal.common.terminal import timestamp

_REMEMBERED_STEPS = 100_000

_SENTENCES = {
    "flow.started": "started {flow}({input})",
    "flow.labelled": "labelled {labels}",
    "flow.planned": "planned as {digest}",
    "flow.claimed": "claimed by {worker}",
    "flow.parked": "parked as {status} ({reason}){: detail}{ until until}",
    "flow.resumed": "to be driven again ({how}){ by by}",
    "flow.round": "round {round}: {flow}({input})",
    "flow.linked": "has the child {child}",
    "flow.cancel_requested": "cancellation asked for{ by by}",
    "flow.unwinding": "undoing its steps{: error}",
    "flow.completed": "completed: {value}",
    "flow.failed": "failed: {error}",
    "flow.cancelled": "cancelled",
    "flow.undo_armed": "can now undo a step",
    "flow.step.started": "{name} started{, attempt attempt}{: preview}",
    "flow.step.progressed": "{step} reports {progress}",
    "flow.stream.written": "stream {name}, through item {through}: {items}",
    "flow.step.waiting": "{name} waits ({reason}){: detail}{ until until}",
    "flow.step.woken": "{step} woken",
    "flow.step.released": "{step} no longer waits",
    "flow.step.completed": "{step} completed: {value}",
    "flow.step.failed": "{step} failed: {error}",
    "flow.step.abandoned": "{step} abandoned",
    "flow.step.resolved": "{step} settled as {verdict}{ by by}",
    "flow.item.ended": "item {item} ended{, failing with failed_step}{: error}",
    "flow.join.decided": "{name} decided by {members}",
    "flow.signalled": "signal {name}",
    "flow.message.sent": "message for {name}",
    "flow.question.asked": "asks: {prompt}",
    "flow.question.answered": "answered {value}{ by by}{ in via}",
    "flow.question.rejected": "answer {value}{ by by}{ in via} sent back: {reason}",
    "flow.question.closed": "question closed ({reason})",
    "square.built": "the square is built",
    "square.joined": "act/{index} @{actor} joined",
    "square.left": "act/{index} @{actor} is done",
    "square.said": "act/{index} @{actor}{ rings the reach}{ replies to act/reply}: {body}",
    "square.held": "act/{index} @{actor} holds the square{: body}",
    "square.resumed": "act/{index} @{actor} resumes the square",
    "square.listened": "act/{index} @{actor}{stop} listens to @{target}",
    "square.ignored": "act/{index} @{actor} ignores @{target}",
    "square.seen": "@{owner} has seen {indexes}",
    "square.origin": "act/{index} came from a flow{, run run}",
}
"""`{words field}` is those words and the field's value, or nothing if the event lacks the field."""

_AS_JSON = ("value", "input", "progress", "items")


class EventDescriber:
    """Describes events in the log's order, and remembers the name of each step that it has seen start."""

    def __init__(self, zone: tzinfo | None = None) -> None:
        self._zone = zone
        self._names: OrderedDict[tuple[str, str], str] = OrderedDict()

    def describe(self, stream: str, tag: str, data: Any) -> str | None:
        """Return a sentence for an event of a flow or a square, and `None` for any other."""
        if tag not in _SENTENCES or not isinstance(data, dict):
            return None
        if "name" in data and "step" in data:
            self._names[stream, data["step"]] = data["name"]
            if len(self._names) > _REMEMBERED_STEPS:
                self._names.popitem(last=False)

        def fill(slot: re.Match[str]) -> str:
            words, field = slot.groups()
            return words + self._show(stream, field, data[field]) if field in data else ""

        return re.sub(r"\{([^{}]*?)(\w+)\}", fill, _SENTENCES[tag])

    def _show(self, stream: str, field: str, value: Any) -> str:
        match field:
            case "item":
                return str(value.rpartition(":")[2])
            case "step" | "failed_step":
                return self._names.get((stream, value), value or "the run")
            case "stop":
                return " no longer"
            case "until":
                return timestamp(value, self._zone)
            case "indexes":
                return ", ".join(f"act/{index}" for index in value)
            case "error":
                return f"{value['lineage'][0].rpartition(':')[2]}: {value['message']}"
        is_plain_text = isinstance(value, str) and field not in _AS_JSON
        return str(value) if is_plain_text else msgspec.json.encode(value).decode()
