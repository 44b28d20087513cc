"""Installing and uninstalling lose none of a person's settings, and the doctor says what to mend."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.agent_hosts import Program, text_of
from tools.harness.processes import PATIENCE

FILES = {"claude": ".claude/settings.json", "codex": ".codex/hooks.json"}
PLUGINS = {"opencode": ".config/opencode/plugins/square.js", "pi": ".pi/agent/extensions/square.ts"}
THEIRS = {
    "description": "café 😀 // no comment \ud83d",
    "hooks": {
        "Stop": [{"matcher": "", "hooks": [{"type": "command", "command": "notify 'it's done'"}]}],
        "SessionStart": [{"hooks": [{"type": "command", "command": "X=1 python -P -m square claude-hook"}]}],
        "PreToolUse": [],
        "Future": {"shape": "unknown"},
    },
    "limit": 12345678901234567890,
}
CLEAN = json.dumps(THEIRS, indent=2) + "\n"


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def problems(cli, *target):
    ran = cli("harness", "doctor", *target, "--json")
    found = [one for findings in json.loads(ran.out)["findings"].values() for one in findings]
    assert ran.code == (2 if found else 0)
    return found


@pytest.mark.parametrize("host", FILES)
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"\ufeff{CLEAN}",
        CLEAN.replace("\n", "\r\n"),
        f"\n\n{CLEAN}  \n",
        json.dumps(THEIRS),
        json.dumps(THEIRS, indent="\t"),
    ],
    ids=["clean", "bom", "crlf", "blank lines", "one line", "tabs"],
)
def test_hooks_merge_with_settings_however_they_were_saved(cli, home, host, text):
    path = save(home / FILES[host], text)
    assert "installed in" in cli("install", host).out
    written = path.read_bytes()
    merged = json.loads(written)
    assert list(merged) == list(THEIRS)
    assert merged["hooks"]["Stop"][0] == THEIRS["hooks"]["Stop"][0]
    assert merged["hooks"]["Stop"][1]["hooks"][0]["command"].endswith(f" -m square {host}-hook")
    assert (b"\r\n" in written, b"\t" in written) == ("\r\n" in text, "\t" in text)

    assert "already installed" in cli("install", host).out
    assert path.read_bytes() == written
    assert "removed" in cli("uninstall", host).out
    assert json.loads(path.read_bytes()) == THEIRS
    assert "was not installed" in cli("uninstall", host).out


@pytest.mark.parametrize("text", ["", " \r\n", "\ufeff", "{}"])
def test_empty_settings_are_no_settings(cli, home, text):
    path = save(home / FILES["claude"], text)
    assert (cli("install", "claude").code, problems(cli, "claude")) == (0, [])
    cli("uninstall", "claude")
    assert json.loads(path.read_text()) == {}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('\n{\n// mine\n"a": 1}', "line 3"),
        ('{"a": 1,}', "not plain JSON"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ("[]", "JSON object"),
        ('{"hooks": []}', "each event to a list"),
        ('{"hooks": {"Stop": {}}}', "each event to a list"),
        ("{}".encode("utf-16"), "not UTF-8"),
        ("[" * 100_000, "not plain JSON"),
    ],
    ids=lambda value: value[:16],
)
def test_settings_that_cannot_be_kept_whole_are_refused_and_untouched(cli, home, text, complaint):
    path = save(home / FILES["claude"], text)
    before = path.read_bytes()
    ran = cli("install", "--all")
    assert (ran.code, ran.out.count("✓"), path.read_bytes()) == (2, 3, before)
    assert complaint in ran.out
    assert complaint in problems(cli, "claude")[0]["problem"] or "Stop" in text


def test_a_linked_file_stays_a_link_and_keeps_its_permissions(cli, home):
    real = save(home / "dotfiles" / "claude.json", CLEAN)
    real.chmod(0o640)
    link = home / FILES["claude"]
    link.parent.mkdir()
    link.symlink_to("../dotfiles/claude.json")
    cli("install", "claude")
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert (problems(cli, "claude"), list(real.parent.iterdir())) == ([], [real])
    real.chmod(0o440)
    assert "read-only" in cli("uninstall", "claude").out


def test_another_installations_hooks_are_replaced_where_they_stand(cli, home):
    old = {
        "type": "command",
        "command": "'/old env/python' -P -m square claude-hook",
        "statusMessage": "mail",
    }
    mine = {"type": "command", "command": "mine"}
    groups = {"Stop": [{"hooks": [old, mine, old]}], "Notification": [{"hooks": [old]}]}
    path = save(home / FILES["claude"], json.dumps({"hooks": groups}))
    assert "another installation" in problems(cli, "claude")[0]["problem"]
    cli("install", "claude")
    merged = json.loads(path.read_text())["hooks"]
    [[ours, theirs], [_]] = [group["hooks"] for group in merged["Stop"]]
    assert (ours["statusMessage"], theirs, "Notification" in merged) == ("mail", mine, False)
    assert "/old env" not in path.read_text()


def test_each_hosts_own_variable_moves_its_settings(cli, home, monkeypatch):
    for variable in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME", "PI_CODING_AGENT_DIR"):
        monkeypatch.setenv(variable, "~/else where")
    paths = [one["path"] for one in json.loads(cli("install", "--all", "--json").out).values()]
    names = ["settings.json", "hooks.json", "opencode/plugins/square.js", "extensions/square.ts"]
    assert paths == [str(home / "else where" / name) for name in names]


def test_uninstalling_what_was_never_installed_makes_nothing(cli, home):
    assert cli("uninstall", "--all").out.count("was not installed") == 4
    assert not list(home.glob(".*"))
    assert (cli("install").code, cli("install", "pi", "--all").code) == (2, 2)


@pytest.mark.parametrize("host", PLUGINS)
def test_a_plugin_replaces_only_itself(cli, home, host):
    path = save(home / PLUGINS[host], "// mine\r\n")
    assert "--force" in cli("install", host).out
    assert "was not installed" in cli("uninstall", host).out
    assert problems(cli, host)[0]["command"] == f"square install {host} --force"
    assert cli("install", host, "--force").code == 0
    assert path.with_name(f"{path.name}.bak").read_bytes() == b"// mine\r\n"
    assert "already installed" in cli("install", host).out

    path.write_text(path.read_text().replace("1000", "5"))
    assert "out of date" in problems(cli, host)[0]["problem"]
    assert (cli("install", host).code, problems(cli, host)) == (0, [])
    cli("uninstall", host)
    assert not path.exists()


@pytest.mark.parametrize("host", FILES)
def test_the_installed_command_works_in_a_project_that_has_its_own_square(build, agent, cli, home, host):
    _, rei = build("rei")
    aoi = agent(host, "aoi")
    rei.express("@aoi ready?")
    save(home / "square" / "__init__.py", "raise SystemExit(2)")
    cli("install", host)
    [hook], *_ = [group["hooks"] for group in json.loads((home / FILES[host]).read_text())["hooks"]["Stop"]]
    ran = subprocess.run(
        hook["command"], shell=True, input=aoi.event("Stop"), capture_output=True, text=True, timeout=PATIENCE
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "ready?" in text_of("Stop", json.loads(ran.stdout), host)


def test_the_doctor_passes_over_unused_hosts_and_its_commands_mend_the_rest(cli, home):
    assert cli("harness", "doctor").out.count("not in use") == 4
    for name in (FILES["claude"], *PLUGINS.values()):
        (home / name).parent.mkdir(parents=True)
    found = problems(cli)
    assert len(found) == 3
    for finding in found:
        cli(*finding["command"].split()[1:])
    assert problems(cli) == []


def test_the_doctor_finds_what_keeps_installed_hooks_from_working(cli, home, codex):
    cli("install", "claude", "codex")
    settings = home / FILES["claude"]
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "disableAllHooks": True}))
    config = save(home / ".codex" / "config.toml", "\ufeff# mine\r\n[features]\r\nhooks = false # why\r\n")
    save(home / ".square" / "host-ledger" / "host.journal", "not a journal" * 100)
    hidden = codex.path.rename(home / "hidden")
    causes = [
        "disableAllHooks",
        "features.hooks",
        "writable_roots",
        "trust",
        "SQUARE_CODEX_BIN",
        "host ledger",
    ]
    assert all(cause in one["problem"] for cause, one in zip(causes, problems(cli), strict=True))

    hidden.rename(codex.path)
    (home / ".square" / "host-ledger" / "host.journal").unlink()
    config.write_text(f'[sandbox_workspace_write]\nwritable_roots = ["{home}/.square"]')
    trust_hooks(home)
    assert problems(cli, "codex") == []
    shutil.rmtree(home / ".square")
    assert "is missing" in problems(cli, "codex")[0]["problem"]
    config.write_text("[features")
    assert "not TOML" in problems(cli, "codex")[0]["problem"]


def trust_hooks(home):
    """Do what Codex does when its user trusts every hook."""
    path = home / FILES["codex"]
    with (home / ".codex/config.toml").open("a") as config:
        for event, groups in json.loads(path.read_text())["hooks"].items():
            for number in range(len(groups)):
                key = f"{path}:{'_'.join(re.findall('[A-Z][a-z]+', event)).lower()}:{number}:0"
                config.write(f'\n[hooks.state."{key}"]\ntrusted_hash = "sha256:0"\n')


@pytest.mark.parametrize(
    "text",
    [
        "",
        '# mine\nmodel = "m" # why\n\n[features]\nhooks = true\n',
        '# mine\r\n[sandbox_workspace_write]\r\nwritable_roots = [\r\n  "/data", # why\r\n]\r\n',
        "sandbox_workspace_write.network_access = true\nthread_unload_delay_secs = 5\n",
        "sandbox_workspace_write = { network_access = true }\n",
    ],
    ids=["empty", "comments", "crlf", "dotted", "inline"],
)
def test_install_leaves_codex_only_its_hooks_to_trust(cli, home, codex, public, text):
    config = save(home / ".codex/config.toml", text)
    assert "trust the new hooks" in cli("install", "codex").out
    written = config.read_bytes().decode()
    options = tomllib.loads(written)
    assert f"{home}/.square" in options["sandbox_workspace_write"]["writable_roots"]
    assert options["thread_unload_delay_secs"] == (5 if "= 5" in text else 0)
    assert (written.count("# "), written.count("\r\n") in (0, written.count("\n"))) == (
        text.count("# "),
        True,
    )
    assert ["trust" in one["problem"] for one in problems(cli, "codex")] == [True]
    cli("uninstall", "codex")
    assert tomllib.loads(config.read_text()) == tomllib.loads(text)


def test_a_codex_hook_that_install_changes_must_be_trusted_again(cli, home, codex):
    cli("install", "codex")
    trust_hooks(home)
    assert ("already installed" in cli("install", "codex").out, problems(cli, "codex")) == (True, [])
    path = home / FILES["codex"]
    path.write_text(path.read_text().replace(sys.executable, "/old/python", 1))
    cli("install", "codex")
    assert "trust" in problems(cli, "codex")[0]["problem"]


def test_claudes_sandbox_is_opened_for_the_ledger_once_it_is_on(cli, home):
    path = save(home / FILES["claude"], "{}")
    cli("install", "claude")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sandbox": {"enabled": True}}))
    [finding] = problems(cli, "claude")
    cli(*finding["command"].split()[1:])
    assert json.loads(path.read_text())["sandbox"]["filesystem"] == {
        "allowWrite": [f"{home}/.square/host-ledger"]
    }
    assert problems(cli, "claude") == []
    cli("uninstall", "claude")
    assert json.loads(path.read_text()) == {"sandbox": {"enabled": True}}


@pytest.mark.parametrize(
    ("host", "old", "new"),
    [
        ("claude", "1.0.9 (Claude Code)", "2.1.358"),
        ("opencode", "0.15.1", "opencode v2.2.5"),
        ("pi", "0.73.1", "1.11.0"),
    ],
)
def test_the_doctor_fails_on_a_host_that_is_too_old(cli, host, old, new):
    cli("install", host)
    Program(host).does(f"echo '{new}'")
    assert problems(cli, host) == []
    Program(host).does(f"echo '{old}'")
    assert "or later" in problems(cli, host)[0]["problem"]


def test_opencode_1_is_told_of_the_terminals_plugin(cli, home):
    Program("opencode").does("echo 1.19.5")
    path = save(home / ".config/opencode/tui.json", '{"plugin": ["mine"]}')
    cli("install", "opencode")
    _, ours = json.loads(path.read_text())["plugin"]
    assert ((path.parent / ours).is_file(), problems(cli, "opencode")) == (True, [])
    cli("uninstall", "opencode")
    assert json.loads(path.read_text()) == {"plugin": ["mine"]}
