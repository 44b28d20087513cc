"""The database file's checksum as of the latest checkpoint, which each writer leaves for the others.

A process cannot tell by itself whether the file was changed only by another's checkpoint, or was then
overwritten too. A record is believed only for the very checkpoint that it names, so one that is old,
torn or missing proves nothing and does no harm.
"""

import os
import struct
from contextlib import closing, suppress
from zlib import crc32

from journal.common.forks import PrivateFile
from journal.stores.sqlite.folder import Folder
from journal.stores.sqlite.layout import Checkpoint

_NAME = "checksum"
_RECORD = struct.Struct("<8sIII")


def publish(folder: Folder, checkpoint: Checkpoint, checksum: int) -> None:
    """Record the checksum that the file has until the next checkpoint."""
    salt, copied, copying = checkpoint
    # Other values can recur with other contents: every new log has no salt, and recovery resets `copied`.
    if any(salt) and copied == copying:
        with suppress(OSError), closing(folder.open_file(_NAME)) as file:
            os.pwrite(file.descriptor, _encode(checkpoint, checksum), 0)


def contradicts(folder: Folder, checkpoint: Checkpoint, checksum: int) -> bool:
    """Return whether another checksum has been recorded for this checkpoint."""
    with (
        suppress(OSError, struct.error),
        closing(PrivateFile(folder.path_of(_NAME), os.O_RDONLY | os.O_NOFOLLOW)) as file,
    ):
        stored = os.pread(file.descriptor, _RECORD.size + 4, 0)
        recorded: int = _RECORD.unpack_from(stored)[-1]
        return recorded != checksum and stored == _encode(checkpoint, recorded)
    return False


def _encode(checkpoint: Checkpoint, checksum: int) -> bytes:
    record = _RECORD.pack(*checkpoint, checksum)
    return record + crc32(record).to_bytes(4)
