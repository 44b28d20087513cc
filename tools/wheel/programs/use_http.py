"""A step fetches a page from a server on loopback."""

from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

from flowkit import Engine, action, step


class QuietHandler(SimpleHTTPRequestHandler):
    def log_request(self, *arguments: object) -> None:
        pass


@action(capabilities=["net:get:http://127.0.0.1:*/**", "net:private:**"])
def fetch(url: str) -> str:
    return step().http.get(url).text


Path("page.txt").write_text("hello")
server = HTTPServer(("127.0.0.1", 0), QuietHandler)
Thread(target=server.serve_forever, daemon=True).start()

with Engine("http.journal") as engine:
    assert engine.run(fetch(f"http://127.0.0.1:{server.server_port}/page.txt")) == "hello"
