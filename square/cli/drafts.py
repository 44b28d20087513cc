"""Saving the body of a say that was not sent, so that it can be sent later."""

import hashlib
import itertools
import re
import shlex
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from journal.common.gitignore import ignore_in
from journal.common.terminal import one_line
from square.cli.call import Call
from square.errors import SquareError
from square.limits import trim
from square.reading.opening import is_file


def save_draft(call: Call, body: str, error: SquareError | None) -> tuple[list[str], str | None]:
    """Save a body beside its square. Return the lines that say so, and the path as a shell takes it."""
    if not trim(body) or not call.given_location:
        return [], None
    folder = (Path(call.location).parent if is_file(call.location) else Path()) / "drafts"
    try:
        path = _write(folder, _stem(call, body), body)
    except OSError as failure:
        return [f"No draft could be saved in {one_line(str(folder))}: {failure.strerror}."], None
    if error is not None:
        error.facts["draft"] = str(path)
    return ["Your words are saved as a draft."], one_line(shlex.quote(str(path)))


def _stem(call: Call, body: str) -> str:
    when = datetime.now(UTC)
    with suppress(SquareError, ValueError):  # A bad SQUARE_NOW_MS may be the very reason for this draft.
        when = datetime.fromtimestamp(call.clock().now() / 1000, UTC)
    who = re.sub(r"[^\w-]", "-", call.given_name or "unnamed")[:48]
    return f"{when:%Y-%m-%dT%H-%M-%SZ}-{who}-{hashlib.sha256(body.encode()).hexdigest()[:8]}"


def _write(folder: Path, stem: str, body: str) -> Path:
    folder.mkdir(exist_ok=True)
    # The folder may be the project's own, so only names like ours are kept out of git.
    itself = [] if (folder / ".gitignore").exists() else ["/.gitignore"]
    with suppress(OSError):
        ignore_in(folder, [*itself, "/????-??-??T??-??-??Z-*.md"])
    for number in itertools.count(1):
        path = folder / (f"{stem}.md" if number == 1 else f"{stem}-{number}.md")
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
            break
    path.write_bytes(body.encode())
    return path
