"""The engine's log: through structlog once the program has configured that, and else through `logging`.

So with no set-up at all, warnings and errors reach standard error. Secrets are masked on either route.
"""

import logging
import sys
from typing import Any

from flowkit.values.masking import masked_entry
from journal.common.terminal import one_line, printable

_LEVELS = logging.getLevelNamesMapping()


def log(level: str, event: object, /, **fields: Any) -> None:
    """Log an event at a level such as `"warning"`."""
    fields = masked_entry({"event": event, **fields})
    # Importing structlog takes longer than a short run, and a program that configured it has done so.
    structlog = sys.modules.get("structlog")
    if structlog is not None and structlog.is_configured():
        getattr(structlog.get_logger("flowkit"), level)(**fields)
    else:
        event, traceback = fields.pop("event"), fields.pop("exception", None)
        line = one_line(" ".join([str(event), *(f"{name}={value!r}" for name, value in fields.items())]))
        text = line if traceback is None else f"{line}\n{printable(str(traceback))}"
        logging.getLogger("flowkit").log(_LEVELS.get(level.upper(), logging.INFO), "%s", text)
