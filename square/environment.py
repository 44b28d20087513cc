"""What a process can tell from where it runs: whose shell it is in, and which square its project has."""

import os
from collections.abc import Mapping
from pathlib import Path

SQUARES_FOLDER = ".square"

_SESSION_VARIABLES = {
    "SQUARE_SESSION_ID": "other",
    "CLAUDE_CODE_SESSION_ID": "claude-code",
    "CODEX_THREAD_ID": "codex",
    "OPENCODE_SESSION_ID": "opencode",
    "PI_SESSION_ID": "pi",
    "PASEO_AGENT_ID": "paseo",
}


def sessions_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the channel of each session that the variables name. A host inherits those of its starter."""
    found: dict[str, str] = {}
    for variable, channel in _SESSION_VARIABLES.items():
        if id := environment.get(variable, "").strip():
            found.setdefault(id, channel)
    return found


def is_claude_without_terminal(environment: Mapping[str, str]) -> bool:
    """Return whether this runs under `claude -p` or an SDK, which would wait for a hook that stays."""
    return environment.get("CLAUDE_CODE_ENTRYPOINT", "cli") != "cli"


def claude_home(environment: Mapping[str, str]) -> Path:
    """Return the folder of Claude Code's settings."""
    return folder_in(environment, "CLAUDE_CONFIG_DIR", "~/.claude")


def codex_home(environment: Mapping[str, str]) -> Path:
    """Return the folder of Codex's settings."""
    return folder_in(environment, "CODEX_HOME", "~/.codex")


def folder_in(environment: Mapping[str, str], variable: str, default: str | Path) -> Path:
    """Return the folder that a variable names, or the default."""
    return Path(environment.get(variable, "").strip() or default).expanduser()


def public_square(folder: Path) -> Path | None:
    """Return the square that every session in a folder joins: the nearest, up to its repository's top.

    Above the folder itself only the user's own counts, or anyone could put one in /tmp.
    """
    folder = folder.absolute()
    for place in (folder, *folder.parents):
        path = place / SQUARES_FOLDER / "PUBLIC.square"
        if path.is_file() and (place == folder or path.stat().st_uid == os.getuid()):
            return path
        if (place / ".git/HEAD").exists():  # Codex's sandbox puts an empty `.git` in any working folder.
            break
    return None
