"""Installing the square's hooks or plugin in each agent host, removing them, and checking them.

host       what every host's setup has
hooks      Claude Code and Codex, with what their sandboxes need
plugins    OpenCode and Pi
settings   changing a person's settings files
"""

from collections.abc import Mapping

from square.environment import claude_home, codex_home, folder_in
from square.hosts.setup.hooks import Claude, Codex
from square.hosts.setup.host import HostSetup
from square.hosts.setup.plugins import OpenCode, Pi


def hosts(environment: Mapping[str, str]) -> dict[str, HostSetup]:
    """Return every host, by the name that commands take."""
    configuration = folder_in(environment, "XDG_CONFIG_HOME", "~/.config")
    return {
        "claude": Claude(claude_home(environment)),
        "codex": Codex(codex_home(environment)),
        "opencode": OpenCode(folder_in(environment, "OPENCODE_CONFIG_DIR", configuration / "opencode")),
        "pi": Pi(folder_in(environment, "PI_CODING_AGENT_DIR", "~/.pi/agent")),
    }
