"""`square install`, `square uninstall` and `square harness doctor`."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import click

from journal.cli.programs import MISUSED
from journal.common.locations import is_url
from journal.common.terminal import one_line
from projections import host as ledger_facts
from square.cli import show
from square.cli.call import Call, command, error_json
from square.delivery import health
from square.delivery.ledger import ACCESS_ERRORS, Ledger, canonical, ledger_path
from square.errors import SquareError, invalid
from square.hosts.setup import hosts
from square.hosts.setup.host import Finding, HostSetup
from square.rules.names import activity_id

_NAMES = ("claude", "codex", "opencode", "pi")
_DETAILS = 20
_LEDGER_TIMEOUT_SECONDS = 5

_targets = click.argument("names", nargs=-1, type=click.Choice(_NAMES), metavar="[HOST]...")
_all = click.option("--all", "every", is_flag=True, help=f"Every host: {', '.join(_NAMES)}.")


@command("install")
@_targets
@_all
@click.option("-f", "--force", is_flag=True, help="Set aside a plugin file that square did not write.")
def install_command(call: Call, names: tuple[str, ...], every: bool, force: bool) -> int | None:
    """Add the square's hooks or plugin to a host's settings."""

    def describe(host: HostSetup, changed: bool) -> str:
        where = show.path(str(host.path))
        return f"installed in {where}. {host.next_step}" if changed else f"already installed in {where}"

    return _change(call, names, every, lambda host: host.install(force=force), describe)


@command("uninstall")
@_targets
@_all
def uninstall_command(call: Call, names: tuple[str, ...], every: bool) -> int | None:
    """Take the square's hooks or plugin out again."""

    def describe(host: HostSetup, changed: bool) -> str:
        return f"removed from {show.path(str(host.path))}" if changed else "was not installed"

    return _change(call, names, every, lambda host: host.uninstall(), describe)


def _change(
    call: Call,
    names: tuple[str, ...],
    every: bool,
    change: Callable[[HostSetup], bool],
    describe: Callable[[HostSetup, bool], str],
) -> int | None:
    """Change each host in turn. One that is refused does not stop the others."""
    if bool(names) == every:
        raise invalid(f"say which hosts: either --all, or any of {', '.join(_NAMES)}")
    results: dict[str, dict[str, Any]] = {}
    lines = []
    for name, host in hosts(os.environ).items():
        if every or name in names:
            try:
                results[name] = {"path": str(host.path), "changed": change(host)}
                lines.append(f"✓ {name}: {describe(host, results[name]['changed'])}")
            except SquareError as refusal:
                results[name] = {"path": str(host.path), "error": error_json(refusal)}
                lines.append(f"✕ {name}: {one_line(refusal.message)}")
    call.answer(results, lambda: lines)
    return MISUSED if any("error" in result for result in results.values()) else None


@command("harness")
@click.argument("action", type=click.Choice(["doctor"]), metavar="doctor")
@click.argument("target", required=False, type=click.Choice([*_NAMES, "delivery"]))
def harness_command(call: Call, action: str, target: str | None) -> int | None:
    """Check a host's setup, or a square's delivery."""
    if target == "delivery":
        return _check_delivery(call)
    findings, lines = {}, []
    for name, host in hosts(os.environ).items():
        if target is None and not host.folder.exists():
            lines.append(f"○ {name}: not in use, since there is no {show.path(str(host.folder))}")
        elif target in (None, name):
            findings[name] = _check_host(host)
            lines += _describe(name, findings[name])
    findings["ledger"] = _check_ledger(call)
    lines += _describe("ledger", findings["ledger"])
    is_ok = not any(findings.values())
    call.answer({"ok": is_ok, "findings": findings}, lambda: lines)
    return None if is_ok else MISUSED


def _check_host(host: HostSetup) -> list[Finding]:
    try:
        return list(host.findings())
    except SquareError as refusal:
        return [Finding(refusal.message)]


def _check_ledger(call: Call) -> list[Finding]:
    if not ledger_path(os.environ).exists():
        return []
    try:
        with call.ledger().journal.write(timeout=_LEDGER_TIMEOUT_SECONDS):
            return []
    except ACCESS_ERRORS as error:
        return [Finding(str(error))]


def _describe(name: str, findings: list[Finding]) -> list[str]:
    lines = [line for one in findings for line in (f"✕ {name}: {one_line(one.problem)}", one.command) if line]
    return lines or [f"✓ {name}: in order"]


def _check_delivery(call: Call) -> int | None:
    square, ledger = call.square(), call.ledger()
    location = canonical(square.journal.location)
    waiting = health.unseen_says(ledger, square.journal)
    counts = Counter(one.state for one in waiting)
    details = sorted(waiting, key=lambda one: one.state not in health.PROBLEMS)[:_DETAILS]
    with ledger.journal.read() as tx:
        releases = [
            {"id": activity_id(index), "recipient": name, "why": evidence.message}
            for name, index, evidence in ledger_facts.releases(tx, location, _DETAILS)
        ]
    obstacle = _obstacle_to_hooks(ledger, location)
    is_ok = obstacle is None and counts.keys().isdisjoint(health.PROBLEMS)

    with square.journal.read() as tx:
        lines = show.header(square, tx)
    lines.append(
        show.dotted(*(f"{count} {state}" for state, count in counts.items())) or "✓ everything was seen"
    )
    if obstacle:
        lines.append(f"✕ {one_line(obstacle)}")
    for one in details:
        what = f"{'✕' if one.state in health.PROBLEMS else '○'} {one.id} to {show.name(one.recipient)}"
        what += f" from {show.name(one.sender)}"
        lines.append(show.dotted(what, show.age(one.at, tx.now), one.state, one_line(one.why)))
    if len(waiting) > _DETAILS:
        lines.append(f"and {len(waiting) - _DETAILS} more")
    lines += [
        show.dotted(f"○ {one['id']} to {show.name(one['recipient'])}", "released", one_line(one["why"]))
        for one in releases
    ]
    if not is_ok:
        advice = "Nothing is lost. Once the cause is mended, to send failed wakes again:"
        lines += ["", advice, call.command("wake")]
    result = {"ok": is_ok, "obstacle": obstacle, "counts": counts, "waiting": details, "releases": releases}
    call.answer(result, lambda: lines)
    return None if is_ok else MISUSED


def _obstacle_to_hooks(ledger: Ledger, location: str) -> str | None:
    """Open a square as a hook would, from its location in the ledger, and return the error if any."""
    try:
        ledger.square_journal(location)
    except ACCESS_ERRORS as error:
        problem = f"hooks and plugins cannot open this square: {error}"
        if is_url(location):
            return f"{problem}. They take a password from SQUARE_LOCATION, PGPASSWORD or ~/.pgpass"
        return problem
    return None
