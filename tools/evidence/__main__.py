"""The long forms of the tests in tests/faults. Run `python -m tools.evidence` from the repository."""

import logging
import tempfile
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import click

from tools.evidence import outages, parked, power, surface
from tools.evidence.endings import faults_of
from tools.evidence.flips import flip
from tools.evidence.fuzzing import PARSERS, fuzz
from tools.evidence.kills import kill_repeatedly
from tools.evidence.limits import try_limits
from tools.evidence.lines import line_faults
from tools.evidence.overlaps import overlap_faults
from tools.evidence.replays import replay_faults
from tools.evidence.tally import Tally
from tools.harness.faulty_disk import BROKEN, FULL

_SHOWN = 5

_seed = click.option("--seed", default=0, help="Another seed gives other faults.")
_warm = click.option("--warm-runs", default=0, help="How many parked runs the worker keeps warm.")


@click.group()
@click.pass_context
def main(context):
    """Try to break flowsquare's promises. The exit status is 1 if that succeeds."""
    logging.disable(logging.ERROR)  # Each fault that is made would be logged.
    context.obj = []


@main.result_callback()
@click.pass_context
def _conclude(context, _):
    context.exit(int(bool(context.obj)))


@main.command()
@click.option("--rounds", default=5, show_default=True, help="How many times to run each workload.")
@_seed
def cuts(rounds, seed):
    """Cut the power at every sync."""
    workloads = {
        "flows and the square": power.cut_the_workload,
        "a version 1 migration": partial(power.cut_a_migration, version=1),
        "a version 2 migration": power.cut_a_migration,
        "a prune": power.cut_a_prune,
    }
    for name, cut in workloads.items():
        for syncs in (True, False):
            with _reporting(name if syncs else f"{name}, with syncs off", must_break=not syncs) as tally:
                for number in range(seed, seed + rounds):
                    with _scratch() as folder:
                        cut(folder, tally, seed=number, syncs=syncs)


@main.command()
@click.option("--programs", default=20_000, show_default=True)
@_seed
@_warm
def endings(programs, seed, warm_runs):
    """Run made-up programs under crashes, cancels and deadlines."""
    with _reporting("programs") as tally:
        for number in range(seed, seed + programs):
            tally.judge(f"seed {number}: {fault}" for fault in faults_of(number, warm_runs))


@main.command()
@click.option("--programs", default=1000, show_default=True)
@_seed
@_warm
def lines(programs, seed, warm_runs):
    """Run made-up crowds of runs under made-up limits by key."""
    with _reporting("programs") as tally:
        for number in range(seed, seed + programs):
            tally.judge(f"seed {number}: {fault}" for fault in line_faults(number, warm_runs))


@main.command()
@click.option("--programs", default=300, show_default=True)
@_seed
@_warm
def replays(programs, seed, warm_runs):
    """Run made-up concurrent code with a crash at each commit, and compare what its replays observe."""
    with _reporting("programs") as tally:
        for number in range(seed, seed + programs):
            tally.judge(f"seed {number}: {fault}" for fault in replay_faults(number, warm_runs=warm_runs))


@main.command()
@click.option("--histories", default=200, show_default=True)
@_seed
def overlaps(histories, seed):
    """Run made-up histories of a schedule under each overlap policy, with crashes, downtime and backfills."""
    with _reporting("histories") as tally:
        for number in range(seed, seed + histories):
            tally.judge(f"seed {number}: {fault}" for fault in overlap_faults(number, tally.seen))


@main.command()
@click.option("--kills", default=1000, show_default=True)
@click.option("--postgres", is_flag=True, help="Keep the journal on a PostgreSQL server of the trial's own.")
@_seed
def kills(kills, postgres, seed):
    """Send SIGKILL to workers and speakers."""
    with _reporting("kills") as tally, _scratch() as folder, ExitStack() as stack:
        url = None
        if postgres:
            from tools.harness.postgres import Server  # Needs the extra.

            url = stack.enter_context(closing(Server(durable=True))).url
        tally.faults = kills
        tally.seen, tally.broken = kill_repeatedly(folder, kills=kills, seed=seed, url=url)


@main.command()
def disks():
    """Fill the disk, and break it, at each write."""
    for name, error in (("a full disk", FULL), ("an I/O error", BROKEN)):
        with _reporting(f"{name} at each write of each commit") as tally, _scratch() as folder:
            disk, tally.broken = outages.sweep(folder, error)
            tally.faults = disk.failures
        with _reporting(f"{name} that lasts, from each write on") as tally:
            for at in count():
                with _scratch() as folder:
                    disk, broken = outages.outage(folder, error, at)
                if not disk.failures:
                    break
                tally.judge(broken)


@main.command()
@click.option("--flips", default=2000, show_default=True)
@_seed
def flips(flips, seed):
    """Flip bits in events, and anywhere in the file."""
    for name, anywhere in (("flips in events", False), ("flips anywhere", True)):
        with _reporting(name) as tally, _scratch() as folder:
            flip(folder, tally, seed=seed, flips=flips, anywhere=anywhere)


@main.command()
@click.option(
    "--effort", default=100_000, show_default=True, help="How many inputs the cheapest parser gets."
)
@_seed
def parsers(effort, seed):
    """Feed mangled input to each parser."""
    for name in PARSERS:
        with _reporting(name) as tally, _scratch() as folder:
            fuzz(name, folder, tally, seed=seed, effort=effort)


@main.command()
def limits():
    """Try input at each limit and past it, under a cap on memory."""
    with _reporting("limits") as tally:
        try_limits(tally, quickly=False)


@main.command("pin-journal")
def pin_journal():
    """Write this format's pinned journal anew. Never do so for a format that has been released."""
    parked.write()


@main.command("pin-names")
@click.option("--allow-losses", is_flag=True, help="Also forget what has gone, which breaks its users.")
def pin_names(allow_losses):
    """Add to the snapshot whatever has become public, by docs/reference/api.md."""
    now = surface.current()
    if not allow_losses and (lost := list(surface.losses(surface.pinned(), now))):
        raise click.ClickException("\n".join(["put these back first:", *lost]))
    surface.pin(now)


@contextmanager
def _scratch():
    with tempfile.TemporaryDirectory(prefix="evidence-") as folder:
        yield Path(folder)


@contextmanager
def _reporting(name, *, must_break=False):
    yield (tally := Tally())
    seen = "".join(f"; {what}: {times:,}" for what, times in sorted(tally.seen.items()))
    click.echo(f"{name}: {tally.faults:,} tried, {len(tally.broken):,} broke a promise{seen}")
    if bool(tally.broken) != must_break:
        click.get_current_context().obj.append(name)
        for promise in tally.broken[:_SHOWN]:
            click.echo(f"  {promise}")


main()
