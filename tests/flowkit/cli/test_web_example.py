"""examples/fastapi_app.py, behind a real server, with its worker in another process."""

import os
import socket
import sys
from pathlib import Path

import httpx

from tools.harness.processes import PATIENCE, ROOT, eventually, started


def test_the_app_starts_and_answers_runs_that_only_the_worker_runs(location):
    env = {**os.environ, "FLOWKIT_JOURNAL": location}
    worker = [
        Path(sys.executable).with_name("flowkit"),
        "worker",
        ROOT / "examples/fastapi_app.py",
        "--quiet",
    ]
    server = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", "fastapi_app:app"]
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        started(*server, "--fd", port.fileno(), "--no-access-log", env=env, pass_fds=[port.fileno()]),
        httpx.Client(
            base_url=f"http://127.0.0.1:{port.getsockname()[1]}", timeout=PATIENCE, trust_env=False
        ) as web,
    ):
        for _ in range(2):
            assert web.post("/refunds", json={"order": "7", "cents": 1250}).json() == {"id": "refund-7"}
        assert web.post("/refunds", json={"order": "7", "cents": 99}).status_code == 409
        assert web.get("/refunds/refund-8").status_code == 404
        assert web.get("/questions").json() == []

        with started(*worker, env=env):
            [question] = eventually(lambda: web.get("/questions").json())
            assert question["context"] == "12.50 for order 7"
            answers = [
                web.post(f"/questions/{question['token']}", json={"value": each})
                for each in ("ok", True, True)
            ]
            assert [each.status_code for each in answers] == [422, 204, 409]
            assert eventually(lambda: web.get("/refunds/refund-7").json()["result"]) == "refunded 7"
