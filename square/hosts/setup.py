"""Installing the square's hooks or plugin in each agent host, removing them, and checking them.

What is installed runs this very interpreter, so it works whatever the host's PATH is. Nothing here
runs a host's own program.
"""

import copy
import json
import os
import shlex
import sys
import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, Protocol

from square.delivery.ledger import ledger_path
from square.delivery.transports import Program
from square.errors import SquareError, invalid
from square.hosts import settings
from square.results import Result

# Without -P, a project's own `square` or `journal` folder would be imported in place of ours.
_COMMAND = (sys.executable, "-P", "-m", "square")
_ENDINGS = ("Interrupt", "SessionEnd")
_MARK = "// Written by `square install`, which replaces it. `square uninstall` removes it."


class Finding(Result, frozen=True):
    """Something that is wrong, and the command that mends it if there is one."""

    problem: str
    command: str | None = None


class Host(Protocol):
    """The setup of one agent host. `folder` holds its settings, and `path` is the file that we change."""

    folder: Path
    path: Path
    next_step: str

    def install(self, *, force: bool) -> bool:
        """Install the hooks or the plugin, and return whether that changed anything."""

    def uninstall(self) -> bool:
        """Remove the hooks or the plugin, and return whether that changed anything."""

    def findings(self) -> Iterator[Finding]:
        """Yield whatever keeps the hooks or the plugin from working."""


def hosts(environment: Mapping[str, str]) -> dict[str, Host]:
    """Return every host, by the name that commands take."""

    def folder(variable: str, default: str | Path) -> Path:
        return Path(environment.get(variable, "").strip() or default).expanduser()

    opencode = folder("OPENCODE_CONFIG_DIR", folder("XDG_CONFIG_HOME", "~/.config") / "opencode")
    return {
        "claude": _Claude(folder("CLAUDE_CONFIG_DIR", "~/.claude")),
        "codex": _Codex(folder("CODEX_HOME", "~/.codex")),
        "opencode": _Plugin("opencode", opencode, "plugins/square.js", "Restart OpenCode."),
        "pi": _Plugin(
            "pi", folder("PI_CODING_AGENT_DIR", "~/.pi/agent"), "extensions/square.ts", "In Pi, run /reload."
        ),
    }


class _Hooks:
    """A host whose JSON settings map each event to groups of hooks."""

    name: str
    file: str
    events: tuple[str, ...]
    next_step: str

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / self.file

    def install(self, *, force: bool) -> bool:
        return self._change(self._wanted())

    def uninstall(self) -> bool:
        return self._change({})

    def findings(self) -> Iterator[Finding]:
        current = settings.read_json(self.path)
        if self._merged(current, {}) == current:
            yield Finding(f"the hooks are not in {self.path}", f"square install {self.name}")
        elif self._merged(current, self._wanted()) != current:
            problem = f"the hooks in {self.path} are incomplete, or run another installation of square"
            yield Finding(problem, f"square install {self.name}")

    def _wanted(self) -> dict[str, dict[str, Any]]:
        command = shlex.join([*_COMMAND, f"{self.name}-hook"])
        return {
            event: {"type": "command", "command": command, "timeout": 3 if event in _ENDINGS else 5}
            for event in self.events
        }

    def _change(self, wanted: dict[str, dict[str, Any]]) -> bool:
        current = settings.read_json(self.path)
        merged = self._merged(current, wanted)
        if merged != current:
            settings.write_json(self.path, merged)
        return merged != current

    def _merged(self, current: dict[str, Any], wanted: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Return settings in which our hooks are just these. Ours are changed where they stand, since
        Codex remembers which hooks are trusted by their places, and only what we empty is removed."""
        merged, missing = copy.deepcopy(current), dict(wanted)
        events = merged.setdefault("hooks", {})
        if not isinstance(events, dict) or not all(
            isinstance(events.get(event, []), list) for event in wanted
        ):
            raise invalid(
                f"`hooks` in {self.path} should map each event to a list: mend it, then run this again"
            )
        for event, groups in list(events.items()):
            for group in list(groups) if isinstance(groups, list) else ():
                hooks = group.get("hooks") if isinstance(group, dict) else None
                for hook in list(filter(self._is_ours, hooks)) if isinstance(hooks, list) else ():
                    if event in missing:
                        hook.update(missing.pop(event))
                        continue
                    _drop(group["hooks"], hook)
                    if not hooks:
                        _drop(groups, group)
                    if not groups:
                        del events[event]
        for event, hook in missing.items():
            events.setdefault(event, []).append({"hooks": [hook]})
        if not events and current.get("hooks") != {}:
            del merged["hooks"]
        return merged

    def _is_ours(self, hook: object) -> bool:
        command = hook.get("command") if isinstance(hook, dict) else None
        try:
            words = shlex.split(command) if isinstance(command, str) else []
        except ValueError:
            return False
        # Any interpreter will do, but a command that someone has added to is theirs.
        return words[1:] == [*_COMMAND[1:], f"{self.name}-hook"]


class _Claude(_Hooks):
    name = "claude"
    file = "settings.json"
    events = ("SessionStart", "UserPromptSubmit", "PostToolBatch", "Stop", "SessionEnd")
    next_step = "Start a new Claude Code session."

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        if settings.read_json(self.path).get("disableAllHooks") is True:
            yield Finding(f"`disableAllHooks` is set in {self.path}: take it out")


class _Codex(_Hooks):
    name = "codex"
    file = "hooks.json"
    events = ("SessionStart", "UserPromptSubmit", "PostToolUse", "Stop", "Interrupt", "SessionEnd")
    next_step = (
        "In Codex, open /hooks and trust the new hooks: it runs none until then. "
        "Its sandbox must let commands write to the host ledger: `square harness doctor codex` checks that."
    )

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        config = self.folder / "config.toml"
        try:
            options = tomllib.loads(settings.read_text(config) or "")
        except tomllib.TOMLDecodeError as error:
            raise invalid(f"{config} is not TOML ({error}): mend it") from None
        for flag in ("hooks", "codex_hooks"):
            if _option(options, "features", flag) is False:
                yield Finding(f"`features.{flag}` is false in {config}: set it to true")
        ledger = ledger_path(os.environ).parent.resolve()
        roots = _option(options, "sandbox_workspace_write", "writable_roots")
        if options.get("sandbox_mode") != "danger-full-access" and not any(
            ledger.is_relative_to(os.path.realpath(Path(str(root)).expanduser()))
            for root in (roots if isinstance(roots, list) else ())
        ):
            yield Finding(
                f'commands in the sandbox cannot write to the host ledger: add "{ledger}" '
                f"to `writable_roots` under [sandbox_workspace_write] in {config}"
            )
        if problem := Program("codex", os.environ).missing():
            yield Finding(f"an idle Codex cannot be woken, since {problem}")


class _Plugin:
    """A host that loads a plugin file, which we write."""

    def __init__(self, name: str, folder: Path, file: str, next_step: str) -> None:
        self.folder = folder
        self.path = folder / file
        self.next_step = next_step
        self._name = name

    def install(self, *, force: bool) -> bool:
        current = settings.read_text(self.path)
        if current is not None and not current.startswith(_MARK):
            backup = self.path.with_name(f"{self.path.name}.bak")
            if not force or backup.exists():
                kept = backup.name
                fix = f"move {kept} away first" if force else f"with --force it is kept as {kept}"
                raise SquareError("conflict", f"{self.path} was not written by square: {fix}")
            settings.write_text(backup, current)
        if current != self._source():
            settings.write_text(self.path, self._source())
        return current != self._source()

    def uninstall(self) -> bool:
        is_ours = (settings.read_text(self.path) or "").startswith(_MARK)
        if is_ours:
            try:
                self.path.unlink()
            except OSError as error:
                raise SquareError("io", f"{self.path} cannot be removed: {error.strerror}") from None
        return is_ours

    def findings(self) -> Iterator[Finding]:
        current, install = settings.read_text(self.path), f"square install {self._name}"
        if current is None:
            yield Finding(f"the plugin is not at {self.path}", install)
        elif not current.startswith(_MARK):
            yield Finding(f"{self.path} was not written by square", f"{install} --force")
        elif current != self._source():
            yield Finding(f"{self.path} is out of date, or runs another installation of square", install)

    def _source(self) -> str:
        parts = (
            files(__package__).joinpath(f"{name}.js").read_text("utf-8") for name in ("receiver", self._name)
        )
        return "\n".join([_MARK, f"const COMMAND = {json.dumps(_COMMAND)};\n", *parts])


def _option(options: dict[str, Any], table: str, key: str) -> object:
    return options[table].get(key) if isinstance(options.get(table), dict) else None


def _drop(items: list[Any], item: object) -> None:
    items[:] = [other for other in items if other is not item]
