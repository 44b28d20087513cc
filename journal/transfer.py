"""A log as JSON Lines: a header, and then one line for each event, with everything that is stored of it.

The header gives the last position and each event keeps its checksum, so a line that was lost or
changed on the way cannot pass unnoticed.
"""

import io
from collections.abc import Iterator
from typing import IO, Annotated, TypeVar

import msgspec

from journal.core.envelope import MAX_INTEGER, Envelope
from journal.core.store import FORMAT, check_format
from journal.core.transaction import MAX_EVENT_BYTES
from journal.errors import BadImport, Damaged, Unreadable, Unstorable
from journal.journal import Journal
from journal.maintenance.checking import check_log, intact_events
from journal.maintenance.copying import Copied, restore_all
from journal.maintenance.progress import Progress, silently, tracked

T = TypeVar("T")

MAX_LINE_CHARACTERS = 2 * MAX_EVENT_BYTES + (1 << 16)
"""Enough for the largest event, even if it is written as a string with every character escaped."""
MAX_HEADER_CHARACTERS = 1 << 20
"""So that a large file of another kind is refused before it is read."""

_Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_INTEGER)]
_Name = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]+$")]


class _Header(msgspec.Struct):
    journal_format: _Count
    last_position: Annotated[int, msgspec.Meta(ge=0, le=MAX_INTEGER)]
    projections: list[str] = []


class _Line(msgspec.Struct, gc=False):
    position: _Count
    transaction: _Count
    stream: _Name
    version: _Count
    type: _Name
    shape: _Count
    at: Annotated[int, msgspec.Meta(ge=-MAX_INTEGER, le=MAX_INTEGER)]
    data: msgspec.Raw
    checksum: int


def export_log(journal: Journal, file: IO[bytes], *, progress: Progress = silently) -> int:
    """Write one snapshot of the log to a binary file, and return the number of events."""
    encode = msgspec.json.Encoder().encode
    count = 0
    with journal.read() as tx:
        file.write(encode(_Header(FORMAT, tx.position, list(tx.catalog()))) + b"\n")
        for event in tracked(intact_events(tx.session, tx.position), "exporting", tx.position, progress):
            # JSON that was stored with line breaks of its own travels as a string.
            data = encode(event.data) if "\n" in event.data or "\r" in event.data else event.data
            file.write(encode(_Line(*event[:7], msgspec.Raw(data), event.checksum)) + b"\n")
            count += 1
    return count


def import_log(file: IO[bytes], target: Journal, *, progress: Progress = silently) -> Copied:
    """Read an export from a binary file into an empty journal, in one transaction."""
    # Bytes that are not UTF-8 are kept as surrogates, so that the error can name their line.
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    reader = _Reader(text)
    try:
        header = reader.header()
        with target.write() as tx:
            last = header.last_position
            try:
                count = restore_all(tx, tracked(reader.envelopes(last), "importing", last, progress))
            except (Damaged, Unreadable, Unstorable) as error:
                raise reader.refusal(str(error)) from None
            if tx.position < last:
                raise reader.refusal(f"the file ends at position {tx.position} of {last}: it was cut short")
            if count < last and (problem := next(check_log(tx, progress), None)):
                raise BadImport(f"{problem} from the file, so nothing was imported: export it again")
        return Copied(count, last, header.projections)
    finally:
        text.detach()


class _Reader:
    """Parses lines, and remembers which it has come to."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._number = 0

    def header(self) -> _Header:
        line = self._next_line(MAX_HEADER_CHARACTERS)
        if line.startswith("SQLite format 3\0"):
            raise BadImport(
                "the file is a database, not an export: open it as it is, or copy it with `journal replay`"
            )
        if not line:
            raise BadImport("the file is empty: give one that `journal export` wrote")
        header = self._parse(line, msgspec.json.Decoder(_Header), "the header that `journal export` writes")
        check_format(header.journal_format, "the file")
        return header

    def envelopes(self, last: int) -> Iterator[Envelope]:
        decoder = msgspec.json.Decoder(_Line)
        while text := self._next_line(MAX_LINE_CHARACTERS):
            line = self._parse(text, decoder, "an event")
            if line.position > last:
                raise self.refusal(f"position {line.position} is past the header's last, {last}")
            try:
                envelope = _envelope_of(line)
            except (ValueError, RecursionError) as error:
                raise self.refusal(f"its data cannot be read ({error})") from None
            yield envelope

    def refusal(self, fault: str) -> BadImport:
        return BadImport(f"line {self._number}: {fault}; nothing was imported")

    def _next_line(self, longest: int) -> str:
        while line := self._text.readline(longest + 1):
            self._number += 1
            if len(line) > longest:
                raise self.refusal(f"it is longer than the limit of {longest:,} characters")
            if not line.isspace():
                break
        return line

    def _parse(self, line: str, decoder: msgspec.json.Decoder[T], expected: str) -> T:
        try:
            return decoder.decode(line)
        except UnicodeError:
            raise self.refusal("it is not UTF-8: save the file in that encoding") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.refusal(f"it is not {expected} ({error})") from None


def _envelope_of(line: _Line) -> Envelope:
    fields = (line.position, line.transaction, line.stream, line.version, line.type, line.shape, line.at)
    envelope = Envelope(*fields, bytes(line.data).decode(), line.checksum)
    value = msgspec.json.decode(line.data)
    if isinstance(value, str):
        msgspec.json.decode(value)
        return envelope._replace(data=value)
    # A tool such as jq may have respaced or re-escaped the data; the checksum then judges our spelling.
    return envelope if envelope.intact else envelope._replace(data=msgspec.json.encode(value).decode())
