"""The console serves the README's run, and its own files."""

import subprocess
from urllib.request import urlopen


def fetch(url: str) -> bytes:
    with urlopen(url, timeout=30) as response:
        return bytes(response.read())


def whole_page(url: str) -> bytes:
    """On a slow machine, a page first comes without its content."""
    while b"data-busy" in (page := fetch(url)):
        pass
    return page


command = ["journal", "ui", "app.journal"]
with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as console:
    try:
        assert console.stdout is not None
        address = console.stdout.readline().strip()
        assert b"job-1" in whole_page(address + "runs")
        assert b"{" in fetch(address + "static/console.css")
    finally:
        console.terminate()
