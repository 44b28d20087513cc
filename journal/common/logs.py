"""Where a line of the log goes: to structlog once the program has configured that, and else to `logging`."""

import sys
from typing import Any

from journal.common.terminal import one_line, printable


def write_log(logger: str, level: str, event: object, /, **fields: Any) -> None:
    """Log an event at a level such as `"warning"`."""
    # Both are slow to import, and a program that has configured structlog has imported it.
    structlog = sys.modules.get("structlog")
    if structlog is not None and structlog.is_configured():
        getattr(structlog.get_logger(logger), level)(event=event, **fields)
        return
    import logging

    traceback = fields.pop("exception", None)
    line = one_line(" ".join([str(event), *(f"{name}={value!r}" for name, value in fields.items())]))
    text = line if traceback is None else f"{line}\n{printable(str(traceback))}"
    logging.getLogger(logger).log(logging.getLevelNamesMapping().get(level.upper(), logging.INFO), "%s", text)
