"""The engine's log: through structlog once the program has configured that, and else through `logging`.

So with no set-up at all, warnings and errors reach standard error. Secrets are masked on either route.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from flowkit.values.masking import masked_entry
from journal.common.logs import write_log

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger


def log(level: str, event: object, /, **fields: Any) -> None:
    """Log an event at a level such as `"warning"`."""
    fields = masked_entry({"event": event, **fields})
    write_log("flowkit", level, fields.pop("event"), **fields)


def step_logger(send: Callable[[str, object, dict[str, Any]], None]) -> "FilteringBoundLogger":
    """Return a structlog logger that hands each line's level, event and fields to a function."""
    import structlog  # It takes longer to import than a short run.

    def hand_over(_: object, level: str, entry: "EventDict") -> NoReturn:
        send(level, entry.pop("event", ""), dict(entry))
        raise structlog.DropEvent

    # As text, a traceback can be masked.
    processors: list[Any] = [structlog.processors.format_exc_info, hand_over]
    logger: FilteringBoundLogger = structlog.wrap_logger(
        structlog.ReturnLogger(), processors, structlog.make_filtering_bound_logger(0)
    )
    return logger
