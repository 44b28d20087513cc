"""A model on loopback that follows a script, in OpenAI's Chat Completions and Responses protocols.

A script is a function of a `Turn`. It returns text, a list of `(tool, arguments)`, an `Error`, or an iterator
of words, which are streamed as it yields them.
"""

import itertools
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Turn(NamedTuple):
    prompts: list[str]
    results: list[str]
    """What the tools have returned so far."""
    tools: list[str]


class Error(NamedTuple):
    status: int
    headers: dict[str, str] | None = None


def _turn_of(request):
    items = request.get("messages") or request["input"]
    return Turn(
        [item["content"] for item in items if item.get("role") == "user"],
        [
            item.get("output", item.get("content"))
            for item in items
            if item.get("role") == "tool" or item.get("type") == "function_call_output"
        ],
        [tool.get("function", tool)["name"] for tool in request.get("tools", ())],
    )


def _chat_events(words, calls):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}

    for word in words:
        failure = {"error": {"message": "no", "type": "server_error"}}
        yield failure if isinstance(word, Error) else chunk({"role": "assistant", "content": word})
    yield chunk({"tool_calls": _chat_calls(calls)} if calls else {}, "tool_calls" if calls else "stop")


def _chat_calls(calls):
    return [
        {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (id, name, arguments) in enumerate(calls)
    ]


def _chat_reply(text, calls):
    message = {"role": "assistant", "content": text or None, "tool_calls": _chat_calls(calls) or None}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    return {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def _response_events(words, calls):
    text, place = "", {"item_id": "o", "output_index": 0, "content_index": 0, "sequence_number": 0}
    for word in words:
        text += word
        yield {"type": "response.output_text.delta", "delta": word, "logprobs": [], **place}
    yield {"type": "response.completed", "sequence_number": 1, "response": _response(text, calls)}


def _response(text, calls):
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"id": "o", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    output = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments}
        for id, name, arguments in calls
    ]
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    head = {"id": "r", "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    return {**head, "output": output or [message], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.turns.append(turn := _turn_of(request))
        reply = self.server.script(turn)
        if isinstance(reply, Error):
            return self._send(reply.status, reply.headers or {}, [json.dumps({"error": {"message": "no"}})])
        words = [reply] if isinstance(reply, str) else () if isinstance(reply, list) else reply
        calls = [
            (f"call_{next(self.server.ids)}", name, json.dumps(arguments))
            for name, arguments in (reply if isinstance(reply, list) else ())
        ]
        is_chat = "messages" in request
        if not request.get("stream"):
            whole = (_chat_reply if is_chat else _response)("".join(words), calls)
            return self._send(200, {}, [json.dumps(whole)])
        events = (_chat_events if is_chat else _response_events)(words, calls)
        lines = (f"data: {json.dumps(event)}\n\n" for event in events)
        return self._send(200, {"Content-Type": "text/event-stream"}, lines)

    def _send(self, status, headers, pieces):
        with suppress(ConnectionError):  # The client may have been killed.
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_model():
    """Yield a server. Set its `script`, and read its `url` and the `turns` that it was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.turns, server.requests, server.ids = [], [], itertools.count(1)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
