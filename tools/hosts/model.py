"""A model on loopback that follows a script, in the three protocols that the hosts speak.

A script is kept under a word. Each request that offers a shell, and whose conversation holds that word,
takes the script's next step. Any other request, such as one for a title, gets a short answer.
"""

import itertools
import json
import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SHELLS = {"Bash": "command", "bash": "command", "shell": "command", "exec_command": "cmd"}
SUMMARY = "All that came before."
_ids = itertools.count()


@dataclass
class Step:
    """One answer: words, a call of a tool, or an error. One that is `held` waits until it is released."""

    words: str = "Fine."
    command: str | None = None
    tool: str | None = None
    arguments: dict = field(default_factory=dict)
    status: int = 200
    held: bool = False
    conversation: str = ""
    """The request that it answered."""
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class Model(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.requests = []
        """The conversation of each request that offered a shell, as JSON text."""
        self.is_compacting = False
        self.otherwise = lambda conversation: Step()
        self._scripts = {}

    def script(self, word, *steps):
        self._scripts[word] = deque(steps)

    def step_for(self, conversation):
        self.requests.append(conversation)
        for word, steps in reversed(self._scripts.items()):
            if steps and word in conversation:
                return steps.popleft()
        return self.otherwise(conversation)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tools = [tool.get("function", tool) for tool in request.get("tools") or ()]
        shell = next((tool["name"] for tool in tools if tool.get("name") in SHELLS), None)
        step = Step("A title")
        latest = json.dumps((request.get("messages") or request["input"])[-1])
        if self.server.is_compacting and "summar" in latest.lower():
            # OpenCode takes only a summary that has the headings that it asked for.
            step = Step(
                "".join(f"{line}\n- {SUMMARY}\n" for line in re.findall(r"#+ [\w &]+", latest)) or SUMMARY
            )
        elif shell and "count_tokens" not in self.path:
            parts = (request.get(key) for key in ("system", "instructions", "messages", "input"))
            conversation = json.dumps(list(parts), ensure_ascii=False)
            step = self.server.step_for(conversation)
            step.conversation = conversation
        step.reached.set()
        if step.held:
            step.released.wait()
        call = (step.tool, step.arguments) if step.tool else None
        if step.command:
            known = (
                tool.get("parameters") or tool["input_schema"] for tool in tools if tool.get("name") == shell
            )
            fields = next(known)["properties"]
            call = (
                shell,
                {
                    SHELLS[shell]: step.command,
                    **{key: value for key, value in step.arguments.items() if key in fields},
                },
            )
        with suppress(OSError):  # The user interrupted.
            self._answer(step, call)

    def _answer(self, step, call):
        self.send_response(step.status)
        self.send_header("Content-Type", "text/event-stream" if step.status == 200 else "application/json")
        self.end_headers()
        if step.status != 200:
            error = {"type": "error", "error": {"type": "invalid_request_error", "message": step.words}}
            self.wfile.write(json.dumps(error).encode())
            return
        protocol = (
            _messages if "/messages" in self.path else _responses if "/responses" in self.path else _chat
        )
        for event in protocol(f"id{next(_ids)}", step.words, call):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if protocol is _chat:
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


def _messages(id, words, call):
    usage = {"input_tokens": 10, "output_tokens": 1}
    message = {"id": id, "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": words}
    if call:
        block = {"type": "tool_use", "id": f"toolu_{id}", "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use" if call else "end_turn"},
        "usage": usage,
    }
    yield {"type": "message_stop"}


def _responses(id, words, call):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": words}]}
    if call:
        *namespace, name = call[0].split(".")
        item = {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(call[1])}
        item |= {"namespace": namespace[0]} if namespace else {}
    yield {"type": "response.created", "response": {"id": id}}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": id}}


def _chat(id, words, call):
    delta = {"role": "assistant", "content": words}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        delta = {
            "role": "assistant",
            "tool_calls": [{"index": 0, "id": id, "type": "function", "function": function}],
        }
    for choice in ({"delta": delta}, {"delta": {}, "finish_reason": "tool_calls" if call else "stop"}):
        yield {"id": id, "object": "chat.completion.chunk", "model": "m", "choices": [{"index": 0, **choice}]}
