"""`square doctor`."""

import shlex

import msgspec

from journal.cli.programs import MISUSED
from journal.common.locations import shown
from journal.common.terminal import counted
from projections import square as facts
from square.cli import show
from square.cli.call import Call, command
from square.reading.doctor import doctor

_PROBLEMS_SHOWN = 20


@command("doctor")
def doctor_command(call: Call) -> int | None:
    """Check every row of the square against its log. Nothing is changed."""
    report = doctor(call.location)
    obstacle = report.unchecked.get(facts.PROJECTION.name)
    is_clean = report.clean and obstacle is None
    if is_clean:
        square = call.square()
        with square.journal.read() as tx:
            count = counted(facts.header(tx).activity_count, "activity", "activities")
            lines = [*show.header(square, tx), f"✓ clean: {count}, and every row follows from the log"]
    else:
        lines = [f"✕ {problem}" for problem in report.problems[:_PROBLEMS_SHOWN]]
        if obstacle is not None:
            lines.append(f"✕ the square's tables were not checked: {obstacle}")
        lines.append("For the whole report, and how to mend it:")
        lines.append(shlex.join(["journal", "doctor", shown(call.location)]))
    call.answer({"clean": is_clean, **msgspec.structs.asdict(report)}, lambda: lines)
    return None if is_clean else MISUSED
