"""Changing a person's settings files without losing anything that is in them."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.exceptions import TOMLKitError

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


def read_toml(path: Path) -> TOMLDocument:
    """Return a file's TOML, in a form that can be changed and written back with its comments."""
    try:
        return tomlkit.parse(read_text(path) or "")
    except TOMLKitError as error:
        raise invalid(f"{path} is not TOML ({error}): mend it, then run this again") from None


def write_toml(path: Path, settings: TOMLDocument) -> None:
    """Replace a file's TOML, and keep its line ends."""
    text = settings.as_string()
    write_text(path, re.sub(r"\r?\n", "\r\n", text) if "\r\n" in (read_text(path) or "") else text)


def look_up(settings: object, *keys: str) -> Any:
    """Return the setting under these keys, or None if there is none."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings


def list_at(path: Path, settings: Any, *keys: str) -> list[Any]:
    """Return the list under these keys, and make it if there is none."""
    for key in keys:
        if not isinstance(settings, MutableMapping):
            break
        if key not in settings:
            settings[key] = [] if key == keys[-1] else {}
        settings = settings[key]
    else:
        if isinstance(settings, list):
            return settings
    raise invalid(f"`{'.'.join(keys)}` in {path} should be a list: mend it, then run this again")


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
