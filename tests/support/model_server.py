"""A model server on loopback, which answers the real OpenAI and Anthropic SDKs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEXT = '{"city": "Kyoto", "nights": 2}'
LIMITED_HEADERS = {
    "Retry-After": "7",
    "X-RateLimit-Remaining-Tokens": "0",
    "Set-Cookie": "session=made-up-cookie",
    "X-Api-Key": "made-up-echo",
}


def _completion(request):
    call = {"id": "t1", "type": "function", "function": {"name": "Trip", "arguments": TEXT}}
    message = {"role": "assistant", "content": TEXT, **({"tool_calls": [call]} if "tools" in request else {})}
    finish = "a_new_reason" if request["model"] == "newer" else "stop"
    head = {"id": "c1", "created": 1, "model": request["model"], "not_in_the_sdk": {"a": [1]}}
    if request.get("stream"):
        choice = {"index": 0, "delta": message, "finish_reason": finish}
        return [{**head, "object": "chat.completion.chunk", "choices": [choice]}]
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {**head, "object": "chat.completion", "choices": [choice]}


def _response(request):
    part = {"type": "output_text", "text": TEXT, "annotations": []}
    output = {"id": "o1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    return {"id": "r1", "object": "response", "created_at": 1, "model": request["model"], "output": [output]}


def _message(request):
    text, tool = {"type": "text", "text": TEXT}, {"type": "tool_use", "id": "t1", "name": "trip", "input": {}}
    usage = {"input_tokens": 1, "output_tokens": 1}
    head = {"id": "m1", "type": "message", "role": "assistant", "model": request["model"], "usage": usage}
    if not request.get("stream"):
        if request["model"] == "newer":
            return {
                **head,
                "content": [text, {"type": "hologram", "depth": 3}],
                "stop_reason": "a_new_reason",
            }
        return {**head, "content": [text, tool], "stop_reason": "tool_use"}
    return [
        {"type": "message_start", "message": {**head, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": text},
        {"type": "content_block_stop", "index": 0},
        {"type": "content_block_start", "index": 1, "content_block": tool},
        {
            "type": "content_block_delta",
            "index": 1,
            "delta": {"type": "input_json_delta", "partial_json": TEXT},
        },
        {"type": "content_block_stop", "index": 1},
        {"type": "message_stop"},
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if request["model"] == "busy":
            return self._send(429, LIMITED_HEADERS, json.dumps({"error": {"message": "slow down"}}))
        answers = {"completions": _completion, "responses": _response, "messages": _message}
        answer = answers[self.path.rpartition("/")[2]](request)
        if isinstance(answer, dict):
            return self._send(200, {"X-Request-Id": "req_1"}, json.dumps(answer))
        events = (f"event: {each.get('type', 'chunk')}\ndata: {json.dumps(each)}\n\n" for each in answer)
        return self._send(200, {"Content-Type": "text/event-stream"}, "".join(events))

    def _send(self, status, headers, body):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def model_server():
    """Yield a server's URL, and the list of the requests that it gets."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.requests
        finally:
            server.shutdown()
