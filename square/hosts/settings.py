"""Changing a person's settings files without losing anything that is in them."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from journal.cli.commands import repeated_key
from square.errors import SquareError, invalid


def read_text(path: Path) -> str | None:
    """Return a file's text with its own line ends, or None if there is no such file."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise invalid(f"{path} is not UTF-8: convert it, then run this again") from None
    except OSError as error:
        raise SquareError("io", f"{path} cannot be read: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Return a file's JSON object. What could not be written back whole is refused."""
    text = (read_text(path) or "").rstrip() or "{}"
    try:
        settings, repeated = json.loads(text), repeated_key(text)
    except (ValueError, RecursionError) as error:
        raise invalid(
            f"{path} is not plain JSON ({error}): mend it, or take out its comments, then run this again"
        ) from None
    if repeated is not None:
        raise invalid(f"{path} has the key {repeated!r} twice: merge the two, then run this again")
    if not isinstance(settings, dict):
        raise invalid(f"{path} does not hold a JSON object: mend it, then run this again")
    return settings


def write_json(path: Path, settings: dict[str, Any]) -> None:
    """Replace a file's JSON, and keep its indentation and line ends."""
    old = read_text(path) or ""
    indent = re.search(r"^[ \t]+", old, re.MULTILINE)
    text = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
    write_text(path, text.replace("\n", "\r\n") if "\r\n" in old else text)


def write_text(path: Path, text: str) -> None:
    """Replace a file at once or not at all. It keeps its permissions, and a link to it stays a link."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = target.stat().st_mode & 0o777 if target.exists() else 0o600
        if not mode & 0o200:
            raise SquareError("io", f"{path} is read-only: make it writable, then run this again")
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)
    except OSError as error:
        raise SquareError("io", f"{path} cannot be written: {error.strerror}") from None
