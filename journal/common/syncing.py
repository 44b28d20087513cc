"""Making what has been written survive a power cut."""

import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Sync a file's contents, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
