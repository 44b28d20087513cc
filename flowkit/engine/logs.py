"""The engine's own log. It goes through structlog once the program has configured that, and else nowhere."""

import sys
from typing import Any, Literal

from flowkit.values.masking import masked_entry


def log(level: Literal["debug", "info", "warning", "error"], event: str, **context: Any) -> None:
    # Importing structlog takes longer than a short run, and a program that configured it has done so.
    structlog = sys.modules.get("structlog")
    if structlog is not None and structlog.is_configured():
        getattr(structlog.get_logger("flowkit"), level)(event, **masked_entry(context))
