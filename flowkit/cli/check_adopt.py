"""`check` and `adopt`: what changed code means for the runs that are open."""

import asyncio
import sys
from collections.abc import Iterator

import click

from flowkit.cli import display
from flowkit.cli.invocation import Invocation, repeat_option, run_argument, subcommand
from flowkit.cli.targets import code_of, declarations_of, refusing_user_errors
from flowkit.engine.dry_replay import divergence_of
from flowkit.engine.plans import (
    CannotResume,
    context_of,
    describe_namesakes,
    describe_new_plan,
    plan_of_round,
    plan_of_undo,
)
from flowkit.engine.registry import Registry
from flowkit.engine.settings import Settings
from flowkit.runs.adopting import AdoptionReport
from flowkit.runs.changes import join_names
from flowkit.runs.rewinding import undo_prefix
from flowkit.runs.views import WayOut
from flowkit.values.masking import masked
from journal import Journal
from journal.cli.commands import say, say_json
from journal.cli.programs import FAILED
from journal.common.terminal import counted
from projections.flows import History, Run, Status, runs, search
from projections.flows.search import Filter

_MOST_SHOWN = 20


@subcommand("check")
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True)
@click.option(
    "--flow", "flows", metavar="NAME", multiple=True, help="Only runs of this flow. May be repeated."
)
@click.option(
    "--replay", is_flag=True, help="Run callbacks and actions' own code against the recorded steps."
)
def check_command(
    invocation: Invocation, targets: tuple[str, ...], flows: tuple[str, ...], replay: bool
) -> None:
    """Find the open runs that this code would strand.

    No step starts and nothing is written. The exit status is 1 if there are any, or any that need --replay.
    """
    sys.dont_write_bytecode = True
    with invocation.redirect_user_output():
        registry, settings = code_of(targets)
    stranded: list[tuple[Run, str, list[WayOut]]] = []
    unforeseen: list[str] = []
    checked = 0
    with invocation.open_to_read() as journal, invocation.redirect_user_output():
        for run, history in _open_runs(journal, flows):
            checked += 1
            fault, can_adopt = _why_declined(registry, run, history)
            is_midway = not fault and _is_midway(history)
            if replay and history.steps and not (fault or history.unwinding or run.cancelling):
                fault, can_adopt = _why_diverged(journal, registry, settings, run, history)
            if fault:
                target = registry.get(history.flow)
                code = target.site.file if len(targets) > 1 and target and target.site else targets[0]
                adopt = invocation.suggest("to go on under the new code", "adopt", [code, run.id])
                way_out = adopt if can_adopt else invocation.suggest("to give it up", "cancel", [run.id])
                stranded.append((run, fault, [way_out]))
            elif is_midway and not replay:
                unforeseen.append(run.id)
    if invocation.as_json:
        found = [
            {"run": run.id, "flow": run.flow, "why": fault, "ways_out": display.ways_json(ways)}
            for run, fault, ways in stranded
        ]
        say_json({"checked": checked, "stranded": found, "unforeseen": unforeseen})
    else:
        for run, fault, ways in stranded:
            say(f"run {run.id!r} of {run.flow}: {fault}")
            display.show_ways(ways)
        if unforeseen:
            say(f"midway through an action's code, which only --replay can judge: {join_names(unforeseen)}")
        judged = counted(checked - len(unforeseen), "open run")
        others = f", and {len(unforeseen)} could not be judged" if unforeseen else ""
        say(f"this code would strand {len(stranded) or 'none'} of {judged}{others}")
    sys.exit(FAILED if stranded or unforeseen else 0)


@subcommand("adopt")
@click.argument("target")
@run_argument
@repeat_option
@click.option(
    "--keep", metavar="STEP", multiple=True, help="This finished step still stands. May be repeated."
)
@click.option("--dry-run", is_flag=True, help="Only say what it would repeat.")
def adopt_command(
    invocation: Invocation,
    target: str,
    id: str,
    repeat: tuple[str, ...],
    keep: tuple[str, ...],
    dry_run: bool,
) -> None:
    """Go on with a run under changed code.

    Every step that still matches is kept. It says first what it would repeat.
    """
    with invocation.redirect_user_output():
        flows = declarations_of([target])
    with invocation.open_engine(flows) as engine:

        def adopt(*, dry_run: bool) -> AdoptionReport:
            with invocation.redirect_user_output(), refusing_user_errors(f"{target} cannot be planned"):
                return engine.handle(id).adopt(repeat=repeat, keep=keep, dry_run=dry_run)

        report = adopt(dry_run=True)
        if not invocation.as_json:
            _show_adoption(report)
        if not dry_run:
            report = adopt(dry_run=False)
        line = f"run {id!r} is unchanged" if dry_run else f"run {id!r} has adopted the new plan"
        invocation.report(engine, id, line, code=target, changed=not dry_run, **dict(report))


def _show_adoption(report: AdoptionReport) -> None:
    nothing = "nothing that can be foreseen" if report.unforeseen else "nothing"
    say(f"would repeat: {join_names(report.repeats, _MOST_SHOWN) or nothing}")
    for heading, labels in (
        ("irreversible, so it needs --repeat or --keep", report.needs_consent),
        ("would keep", report.kept),
        ("would drop", report.drops),
        ("kept only if the action's code makes the same call again", report.unforeseen),
    ):
        if labels:
            say(f"{heading}: {join_names(labels, _MOST_SHOWN)}")


def _open_runs(journal: Journal, flows: tuple[str, ...]) -> Iterator[tuple[Run, History]]:
    """Yield open runs oldest first, so that a parent's plan has named its child's flow by then."""
    wanted = Filter(statuses=tuple(each for each in Status if not each.ended))
    with journal.read() as tx:
        found = {
            run.position: run.id for run in search.matching(tx, wanted) if not flows or run.flow in flows
        }
    for _, id in sorted(found.items()):
        with journal.read() as tx:
            run = runs.find(tx, id)
            history = History.read(tx, run) if run and not run.status.ended else None
        if run and history:
            yield run, history


def _why_declined(registry: Registry, run: Run, history: History) -> tuple[str, bool]:
    """Say why a worker with this code would decline a run, and whether adopting would mend that."""
    try:
        for armed in history.undos.values():
            for index, call in enumerate(armed.calls):
                context, prefix = context_of(registry, armed.variables), undo_prefix(armed, index)
                context.run(plan_of_undo, registry, history, call, prefix, run.pool, needs_code=False)
        if history.unwinding or run.cancelling:
            return "", False
        if registry.get(history.flow) is None:
            fix = "add a target that has, or leave it out with --flow"
            return f"this code has no {history.flow}: {fix}", False
        graph = plan_of_round(registry, history, run.pool, needs_code=False)
    except CannotResume as unfit:
        return str(unfit), unfit.can_adopt
    registry.learn(graph.declarations())
    if fault := describe_namesakes(history, graph):
        return fault, True
    if history.plan is None or history.plan.digest == graph.digest:
        return "", False
    return describe_new_plan(history, graph), True


def _is_midway(history: History) -> bool:
    return any(map(history.is_midway, history.steps.values()))


def _why_diverged(
    journal: Journal, registry: Registry, settings: Settings, run: Run, history: History
) -> tuple[str, bool]:
    """Like `_why_declined`, for a run whose plan fits and whose code has yet to be tried."""
    try:
        graph = plan_of_round(registry, history, run.pool, needs_code=_is_midway(history))
    except CannotResume as unfit:
        return str(unfit), False
    return masked(asyncio.run(divergence_of(journal, registry, settings, run, history, graph)) or ""), True
