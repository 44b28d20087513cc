"""The setup of Claude Code and Codex: their hooks, and the folders that their sandboxes must leave open."""

import copy
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from square.delivery.ledger import ledger_path
from square.delivery.transports import Program
from square.environment import public_square
from square.errors import invalid
from square.hosts.setup import settings
from square.hosts.setup.host import COMMAND, Finding, HostSetup, make_ledger_folder

_ENDING_EVENTS = ("Interrupt", "SessionEnd")
_WATCH_SECONDS = 2_000_000
"""About the longest that a JavaScript timer can be set for."""
_UNLOAD_DELAY = "thread_unload_delay_secs"


class _HookPlace(NamedTuple):
    """Where one of our hooks goes."""

    event: str
    is_watcher: bool = False


class _HookSetup(HostSetup):
    """A host whose JSON settings map each event to groups of hooks."""

    events: tuple[str, ...]
    watched_events: tuple[str, ...]
    background: str
    """The option that lets a hook run on."""

    def install(self, *, force: bool) -> bool:
        current = settings.read_json(self.path)
        wanted = self._merged(current, self._wanted())
        self._open_sandbox(wanted)
        if wanted != current:
            settings.write_json(self.path, wanted)
        return make_ledger_folder() or wanted != current

    def uninstall(self) -> bool:
        current = settings.read_json(self.path)
        wanted = self._merged(current, {})
        if wanted != current:
            self._close_sandbox(wanted)
            settings.write_json(self.path, wanted)
        return wanted != current

    def findings(self) -> Iterator[Finding]:
        current = settings.read_json(self.path)
        if self._merged(current, {}) == current:
            yield self.needs_install(f"the hooks are not in {self.path}")
            return
        if self._merged(current, self._wanted()) != current:
            yield self.needs_install(
                f"the hooks in {self.path} are incomplete, or run another installation of square"
            )
        if not (folder := ledger_path(os.environ).parent).is_dir():
            yield self.needs_install(f"{folder} is missing, and a command in the sandbox cannot make it")
        yield from super().findings()
        yield from self._own_findings(current)

    def _own_findings(self, current: dict[str, Any]) -> Iterator[Finding]:
        raise NotImplementedError

    def _open_sandbox(self, wanted: dict[str, Any]) -> None:
        raise NotImplementedError

    def _close_sandbox(self, wanted: dict[str, Any]) -> None:
        raise NotImplementedError

    def _wanted(self) -> dict[_HookPlace, dict[str, Any]]:
        command = shlex.join([*COMMAND, f"{self.name}-hook"])
        wanted: dict[_HookPlace, dict[str, Any]] = {
            _HookPlace(event): {
                "type": "command",
                "command": command,
                "timeout": 3 if event in _ENDING_EVENTS else 5,
            }
            for event in self.events
        }
        watcher = {
            "type": "command",
            "command": f"{command} --watch",
            "timeout": _WATCH_SECONDS,
            self.background: True,
        }
        return wanted | {_HookPlace(event, is_watcher=True): dict(watcher) for event in self.watched_events}

    def _merged(self, current: dict[str, Any], wanted: dict[_HookPlace, dict[str, Any]]) -> dict[str, Any]:
        """Return settings in which our hooks are just these. Ours are changed where they stand, since
        Codex remembers which hooks are trusted by their places, and only what we empty is removed."""
        merged, missing = copy.deepcopy(current), dict(wanted)
        events = merged.setdefault("hooks", {})
        if not isinstance(events, dict) or not all(
            isinstance(events.get(place.event, []), list) for place in wanted
        ):
            raise invalid(
                f"`hooks` in {self.path} should map each event to a list: mend it, then run this again"
            )
        emptied = []
        for place, _, group, hook in list(self._ours(merged)):
            if place in missing:
                hook.update(missing.pop(place))
                continue
            _drop(group["hooks"], hook)
            if not group["hooks"]:
                _drop(events[place.event], group)
            if not events[place.event]:
                emptied.append(place.event)
        for event in _added_by_us(list(events), emptied):
            del events[event]
        for place, hook in missing.items():
            matcher = {"matcher": "Bash|mcp__.*square.*"} if place.event == "PreToolUse" else {}
            events.setdefault(place.event, []).append({**matcher, "hooks": [hook]})
        if not events and current.get("hooks") != {}:
            del merged["hooks"]
        return merged

    def _ours(
        self, current: dict[str, Any]
    ) -> Iterator[tuple[_HookPlace, str, dict[str, Any], dict[str, Any]]]:
        """Yield each hook of ours: its place, its position there, its group and itself."""
        events = current.get("hooks")
        for event, groups in events.items() if isinstance(events, dict) else ():
            for group_number, group in enumerate(groups if isinstance(groups, list) else ()):
                hooks = settings.look_up(group, "hooks")
                for number, hook in enumerate(hooks if isinstance(hooks, list) else ()):
                    if (options := self._options_of(hook)) in ([], ["--watch"]):
                        yield _HookPlace(event, bool(options)), f"{group_number}:{number}", group, hook

    def _options_of(self, hook: object) -> list[str] | None:
        """Return what follows our command in a hook. Any interpreter will do."""
        command, ours = settings.look_up(hook, "command"), [*COMMAND[1:], f"{self.name}-hook"]
        try:
            words = shlex.split(command)[1:] if isinstance(command, str) else []
        except ValueError:
            return None
        return words[len(ours) :] if words[: len(ours)] == ours else None


class Claude(_HookSetup):
    name = "claude"
    file = "settings.json"
    package = "@anthropic-ai/claude-code"
    oldest = (2, 1, 0)
    events = (
        "SessionStart",
        "UserPromptSubmit",
        "PreToolUse",
        "PostToolBatch",
        "Stop",
        "StopFailure",
        "SessionEnd",
    )
    watched_events = ("SessionStart", "UserPromptSubmit", "Stop")
    background = "asyncRewake"
    next_step = "Start a new Claude Code session."
    _writable = ("sandbox", "filesystem", "allowWrite")

    def _own_findings(self, current: dict[str, Any]) -> Iterator[Finding]:
        if current.get("disableAllHooks") is True:
            yield Finding(f"`disableAllHooks` is set in {self.path}: take it out")
        for folder in self._closed_folders(current):
            yield self.needs_install(
                f"commands in the sandbox cannot write to {folder}: it is not in `allowWrite`"
            )

    def _open_sandbox(self, wanted: dict[str, Any]) -> None:
        if closed := self._closed_folders(wanted):
            settings.list_at(self.path, wanted, *self._writable).extend(closed)

    def _close_sandbox(self, wanted: dict[str, Any]) -> None:
        if _remove_folders(settings.look_up(wanted, *self._writable)):
            del wanted["sandbox"]["filesystem"]["allowWrite"]
            if not wanted["sandbox"]["filesystem"]:
                del wanted["sandbox"]["filesystem"]

    def _closed_folders(self, current: dict[str, Any]) -> list[str]:
        project = (Path(".claude", name) for name in ("settings.json", "settings.local.json"))
        layers = [
            current,
            *(settings.read_json(path) for path in project if path.resolve() != self.path.resolve()),
        ]
        if not any(settings.look_up(layer, "sandbox", "enabled") is True for layer in layers):
            return []
        return _unwritable_folders(*(settings.look_up(layer, *self._writable) for layer in layers))


class Codex(_HookSetup):
    name = "codex"
    file = "hooks.json"
    package = "@openai/codex"
    oldest = (0, 177, 0)
    events = (
        *("SessionStart", "UserPromptSubmit", "PreModelRequest", "PostModelRequest"),
        *("PostToolUse", "Stop", "Interrupt", "SessionEnd"),
    )
    watched_events = ("SessionStart", "UserPromptSubmit")
    background = "async"
    next_step = (
        "One step is left: start Codex, and trust the new hooks when it asks, or under /hooks. "
        "If it is running already, first run `codex app-server daemon stop`."
    )
    _writable = ("sandbox_workspace_write", "writable_roots")

    def install(self, *, force: bool) -> bool:
        before = settings.read_text(self._config)
        return super().install(force=force) or settings.read_text(self._config) != before

    @property
    def _config(self) -> Path:
        return self.folder / "config.toml"

    def _own_findings(self, current: dict[str, Any]) -> Iterator[Finding]:
        options = settings.read_toml(self._config).unwrap()
        for flag in ("hooks", "codex_hooks"):
            if settings.look_up(options, "features", flag) is False:
                yield Finding(f"`features.{flag}` is false in {self._config}: set it to true")
        for folder in self._closed_folders(options):
            yield self.needs_install(
                f"commands in the sandbox cannot write to {folder}: it is not in `writable_roots`"
            )
        trust = [settings.look_up(options, "hooks", "state", key) for key in self._by_trust_key(current)]
        if not all(
            settings.look_up(one, "trusted_hash") and one.get("enabled") is not False for one in trust
        ):
            yield Finding(
                "Codex has not been told to trust the hooks, and runs none: start it, and open /hooks"
            )
        if problem := Program("codex", os.environ).missing():
            yield Finding(f"an idle Codex cannot be woken, since {problem}")

    def _open_sandbox(self, wanted: dict[str, Any]) -> None:
        options = settings.read_toml(self._config)
        before = options.as_string()
        if closed := self._closed_folders(options):
            settings.list_at(self._config, options, *self._writable).extend(closed)
        # Otherwise a session that its user has closed lives on for a minute, and is woken unwatched.
        options.setdefault(_UNLOAD_DELAY, 0)
        # Trust in a hook that has changed no longer counts. Without it, the doctor can tell.
        trust, old = (
            settings.look_up(options, "hooks", "state"),
            self._by_trust_key(settings.read_json(self.path)),
        )
        for key, hook in self._by_trust_key(wanted).items():
            if hook != old.get(key) and settings.look_up(trust, key) is not None:
                del trust[key]
        if options.as_string() != before:
            settings.write_toml(self._config, options)

    def _close_sandbox(self, wanted: dict[str, Any]) -> None:
        options = settings.read_toml(self._config)
        before = options.as_string()
        if _remove_folders(settings.look_up(options, *self._writable)):
            table: Any = options["sandbox_workspace_write"]
            del table["writable_roots"]
            if not table:
                del options["sandbox_workspace_write"]
        if options.get(_UNLOAD_DELAY) == 0:
            del options[_UNLOAD_DELAY]
        if options.as_string() != before:
            settings.write_toml(self._config, options)

    def _closed_folders(self, options: Any) -> list[str]:
        is_open = options.get("sandbox_mode") == "danger-full-access"
        return [] if is_open else _unwritable_folders(settings.look_up(options, *self._writable))

    def _by_trust_key(self, current: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return our hooks, by the keys under which Codex records that they are trusted."""
        return {
            f"{self.path}:{re.sub('(?<=.)(?=[A-Z])', '_', place.event).lower()}:{position}": hook
            for place, position, _, hook in self._ours(current)
        }


def _needed_folders() -> list[Path]:
    """Return what agents' commands write to: the ledger, and this project's square if they start below it."""
    public = public_square(Path())
    return [ledger_path(os.environ).parent.resolve(), *([public.parent.resolve()] if public else [])]


def _unwritable_folders(*lists: object) -> list[str]:
    """Return the needed folders that none of these lists of writable folders covers."""
    roots = [
        os.path.realpath(Path(str(root)).expanduser())
        for one in lists
        if isinstance(one, list)
        for root in one
    ]
    return [str(folder) for folder in _needed_folders() if not any(map(folder.is_relative_to, roots))]


def _remove_folders(roots: object) -> bool:
    """Take the needed folders out of a list, and return whether that has emptied it."""
    if not isinstance(roots, list):
        return False
    found = [folder for folder in map(str, _needed_folders()) if folder in roots]
    for folder in found:
        roots.remove(folder)
    return bool(found) and not roots


def _added_by_us(events: list[str], emptied: list[str]) -> list[str]:
    """Return which of the emptied events were added by `install`, and so may be removed.

    It appends its events together at the end. One that stands alone among the user's was there before.
    """

    def is_the_users(event: str) -> bool:
        before, after = events[: events.index(event)], events[events.index(event) + 1 :]
        return bool(after) and not {*before[-1:], after[0]} & set(emptied)

    return [event for event in emptied if not is_the_users(event)]


def _drop(items: list[Any], item: object) -> None:
    items[:] = [other for other in items if other is not item]
