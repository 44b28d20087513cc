"""An event as it is stored, and as a reader gets it."""

import struct
from typing import NamedTuple
from zlib import crc32

import msgspec

from journal.core.events import Event

MAX_INTEGER = 2**63 - 1

_pack = struct.Struct("<5q").pack


class Envelope(NamedTuple):
    """One row of the table `events`, undecoded and unchecked."""

    position: int
    transaction: int
    stream: str
    version: int
    type: str
    shape: int
    at: int
    data: str
    checksum: int

    @property
    def intact(self) -> bool:
        """Whether the checksum fits the other fields."""
        return checksum(*self[:-1]) == self.checksum


class Record(msgspec.Struct, frozen=True, gc=False):
    """An event with its place in the log."""

    position: int
    """Counts from 1 across the journal, in the order of commits."""
    transaction: int
    """The position of the first event that was committed with this one."""
    stream: str
    version: int
    """Counts from 1 within the stream, without gaps."""
    type: str
    at: int
    event: Event


def checksum(
    position: int, transaction: int, stream: str, version: int, type: str, shape: int, at: int, data: str
) -> int:
    """Return the CRC-32 of the numbers, then of the texts joined by NUL, which none of them can hold."""
    try:
        numbers = _pack(position, transaction, version, shape, at)
    except struct.error:  # Only damage puts anything else there.
        return -1
    return crc32(numbers + f"{stream}\0{type}\0{data}".encode())
