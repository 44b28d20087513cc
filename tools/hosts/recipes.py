"""How each host is installed, pointed at the scripted model, and operated from its keyboard."""

import json
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import tomlkit

KEY = "sk-made-up-0000000000000000000000000000"


@dataclass(frozen=True)
class Recipe:
    host: str
    """Its name for `square install`."""
    package: str
    program: str
    """The path of its program under `node_modules`, as a pattern."""
    configure: Callable[[Path, Path, str], dict[str, str]]
    """Write its settings, given a home, a project and the model's address, and return its variables."""
    ready: str
    """What its screen shows once it takes a prompt."""
    interrupt: tuple[str, ...] = ("Escape",)
    clear: str = "/new"
    quit: str = "/quit"

    @property
    def one_job(self):
        """The command that runs a prompt without a terminal."""
        return f"{self.host} {({'codex': 'exec', 'opencode': 'run'}).get(self.host, '-p')}"

    def is_host(self, process):
        """Return whether a process, given by its folder in /proc, is the host's own."""
        with suppress(OSError):
            return self.host in Path((process / "cmdline").read_text().split("\0")[0]).name
        return False

    @contextmanager
    def mcp_server(self, machine, argv):
        """Give new sessions the square's MCP server, and yield the tool and the arguments that join."""
        file, server, call = {
            "claude": (".claude.json", {"mcpServers": {"square": _command(argv)}}, ("mcp__square__join", {})),
            "codex": (
                ".codex/config.toml",
                {"mcp_servers": {"square": _command(argv) | {"default_tools_approval_mode": "approve"}}},
                ("mcp__square.join", {}),
            ),
            "opencode": (
                ".config/opencode/opencode.json",
                {"mcp": {"square": {"type": "local", "command": argv}}},
                ("square_join", {}),
            ),
            "pi": (
                ".pi/agent/mcp.json",
                {"mcpServers": {"square": _command(argv) | {"exposure": "direct"}}},
                ("mcp__square__join", {}),
            ),
        }[self.host]
        if self.package.startswith("@opencode/cli"):
            call = "execute", {"code": "return await tools.square.join({})"}
        path = machine.home / file
        old = path.read_text() if path.exists() else "{}"
        _write(
            path, f"{old}\n{tomlkit.dumps(server)}" if path.suffix == ".toml" else json.loads(old) | server
        )
        try:
            yield call
        finally:
            _write(path, old)


def _command(argv):
    return {"command": argv[0], "args": argv[1:]}


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))


def _claude(home, project, url):
    state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [KEY[-20:]]},
        "projects": {str(project): {"hasTrustDialogAccepted": True}},
    }
    _write(home / ".claude.json", state)
    allowed = {"allow": ["Bash", "mcp__square"], "defaultMode": "default"}
    _write(home / ".claude/settings.json", {"permissions": allowed, "sandbox": {"enabled": True}})
    return {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
    }


def _codex(home, project, url):
    config = f"""\
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "SCRIPTED_KEY"

[projects."{project}"]
trust_level = "trusted"

[analytics]
enabled = false

# Otherwise a home under /tmp would be writable, and would hide what the sandbox refuses.
[sandbox_workspace_write]
exclude_slash_tmp = true
"""
    _write(home / ".codex/config.toml", config)
    return {"SCRIPTED_KEY": KEY}


def _opencode(home, project, url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {"m": {"name": "Scripted"}},
    }
    _write(
        home / ".config/opencode/opencode.json", {"provider": {"scripted": provider}, "model": "scripted/m"}
    )
    # Version 1 asks npm for a package as it starts, and would try for over a minute.
    return {
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "npm_config_offline": "true",
    }


def _pi(home, project, url):
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": KEY, "models": [{"id": "m"}]}
    _write(home / ".pi/agent/models.json", {"providers": {"scripted": provider}})
    chosen = {"defaultProvider": "scripted", "defaultModel": "m", "compaction": {"keepRecentTokens": 1}}
    _write(home / ".pi/agent/settings.json", chosen)
    return {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}


_TWICE = ("Escape", "Escape")

RECIPES = {
    "claude": Recipe(
        "claude",
        "@anthropic-ai/claude-code@2.1.358",
        "@anthropic-ai/claude-code-linux-*64/claude",
        _claude,
        "for shortcuts",
        clear="/clear",
        quit="/exit",
    ),
    "codex": Recipe("codex", "@openai/codex@0.177.3", ".bin/codex", _codex, "Ask Codex", clear="/clear"),
    "opencode": Recipe(
        "opencode",
        "@opencode/cli@2.2.5",
        "@opencode/cli-linux-*64/bin/opencode",
        _opencode,
        "Scripted",
        _TWICE,
        quit="/exit",
    ),
    "opencode1": Recipe(
        "opencode",
        "opencode-ai@1.19.5",
        "opencode-linux-*64/bin/opencode",
        _opencode,
        "Scripted",
        _TWICE,
        quit="/exit",
    ),
    "pi": Recipe("pi", "@earendil-works/pi-coding-agent@1.11.0", ".bin/pi", _pi, "%/128k"),
}
