"""The setup of OpenCode and Pi, which load plugin files that we write."""

import json
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from square.errors import SquareError
from square.hosts.setup import settings
from square.hosts.setup.host import COMMAND, Finding, HostSetup, make_ledger_folder

_MARK = "// Written by `square install`, which replaces it. `square uninstall` removes it."


class _PluginSetup(HostSetup):
    """A host with plugin files."""

    sources: tuple[tuple[str, str], ...]
    """Each file, and the script in this package that it holds."""

    def install(self, *, force: bool) -> bool:
        changed = [self._write(path, source, force) for path, source in self._wanted().items()]
        return make_ledger_folder() or any(changed)

    def uninstall(self) -> bool:
        ours = [path for path in self._wanted() if (settings.read_text(path) or "").startswith(_MARK)]
        for path in ours:
            try:
                path.unlink()
            except OSError as error:
                raise SquareError("io", f"{path} cannot be removed: {error.strerror}") from None
        return bool(ours)

    def findings(self) -> Iterator[Finding]:
        for path, source in self._wanted().items():
            if (current := settings.read_text(path)) is None:
                yield self.needs_install(f"the plugin is not at {path}")
            elif not current.startswith(_MARK):
                yield Finding(f"{path} was not written by square", f"square install {self.name} --force")
            elif current != source:
                yield self.needs_install(f"{path} is out of date, or runs another installation of square")
            else:
                continue
            break
        yield from super().findings()

    def _write(self, path: Path, source: str, force: bool) -> bool:
        current = settings.read_text(path)
        if current is not None and not current.startswith(_MARK):
            backup = path.with_name(f"{path.name}.bak")
            if not force or backup.exists():
                fix = (
                    f"move {backup.name} away first" if force else f"with --force it is kept as {backup.name}"
                )
                raise SquareError("conflict", f"{path} was not written by square: {fix}")
            settings.write_text(backup, current)
        if current != source:
            settings.write_text(path, source)
        return current != source

    def _wanted(self) -> dict[Path, str]:
        def script(name: str) -> str:
            return files("square.hosts").joinpath(f"{name}.js").read_text("utf-8")

        opening = [_MARK, f"const COMMAND = {json.dumps(COMMAND)};\n", script("receiver")]
        return {self.folder / file: "\n".join([*opening, script(name)]) for file, name in self.sources}


class Pi(_PluginSetup):
    name = "pi"
    file = "extensions/square.ts"
    sources = ((file, "pi"),)
    package = "@earendil-works/pi-coding-agent"
    oldest = (1, 0, 0)
    next_step = "In Pi, run /reload."


class OpenCode(_PluginSetup):
    """Version 2 finds the terminal's plugin by itself. Version 1 must be told of it, in `tui.json`."""

    name = "opencode"
    file = "plugins/square.js"
    _terminal_plugin = "./plugins/square-terminal/tui.js"
    sources = ((file, "opencode"), (_terminal_plugin, "opencode_terminal"))
    package = "opencode-ai"
    oldest = (1, 19, 0)
    next_step = "Restart OpenCode."

    def install(self, *, force: bool) -> bool:
        changed = super().install(force=force)
        if is_unlisted := self._is_unlisted():
            options = settings.read_json(self._tui_settings)
            settings.list_at(self._tui_settings, options, "plugin").append(self._terminal_plugin)
            settings.write_json(self._tui_settings, options)
        return changed or is_unlisted

    def uninstall(self) -> bool:
        if changed := super().uninstall():
            with suppress(OSError):
                (self.folder / self._terminal_plugin).parent.rmdir()
        if self._terminal_plugin in (settings.read_text(self._tui_settings) or ""):
            options = settings.read_json(self._tui_settings)
            with suppress(ValueError):
                settings.list_at(self._tui_settings, options, "plugin").remove(self._terminal_plugin)
                settings.write_json(self._tui_settings, options)
        return changed

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        if self.path.exists() and self._is_unlisted():
            yield self.needs_install(
                f"{self._tui_settings} does not list {self._terminal_plugin} under `plugin`"
            )

    @property
    def _tui_settings(self) -> Path:
        return self.folder / "tui.json"

    def _is_unlisted(self) -> bool:
        is_listed = self._terminal_plugin in (settings.read_text(self._tui_settings) or "")
        return not is_listed and (self.version() or (2,)) < (2,)
