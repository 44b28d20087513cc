"""`square migrate` and `square export`."""

import click
import msgspec

from journal.common.terminal import counted
from square.cli import show
from square.cli.call import Call, command
from square.legacy import Counts, export, migrate


@command("migrate")
def migrate_command(call: Call) -> None:
    """Convert an older file in place, with nothing lost."""
    counts, where = migrate(call.location), show.path(call.location)
    line = f"✓ {where} is current already" if counts is None else f"✓ migrated {where}: {_describe(counts)}"
    call.answer({"migrated": counts is not None, **(msgspec.to_builtins(counts) or {})}, lambda: [line])


@command("export")
@click.argument("path")
def export_command(call: Call, path: str) -> None:
    """Write a copy in the older version 2 format."""
    counts = export(call.square(), path)
    line = f"✓ exported to {show.path(path)}: {_describe(counts)}"
    call.answer({"path": path, **msgspec.to_builtins(counts)}, lambda: [line])


def _describe(counts: Counts) -> str:
    activities = counted(counts.activities, "activity", "activities")
    rest = ((counts.receipts, "receipt"), (counts.leases, "lease"), (counts.routes, "route"))
    return ", ".join([activities, *(counted(number, noun) for number, noun in rest)])
