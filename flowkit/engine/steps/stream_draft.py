"""Which of the items that an action's code writes to one stream are new, and which attempt they belong to.

Code that starts again writes again. If it had run no steps, or had failed, that is a new attempt, whose
items replace the earlier ones. Plain code that is replayed after a park or a crash goes on in its old
attempt instead. A mark says how many items that attempt has, so that many are held back, and then dropped:

- if they are the same as before, or
- if the code is still replaying steps by then, and so is known to have been here. An item may hold a time.

Otherwise the code has written something else this time, as a model would, and they begin a new attempt.

Nothing here locks, reads or writes.
"""

from hashlib import blake2b

from flowkit.runs.streams import Batch
from projections.flows.events import StreamMarked

_BATCH_BYTES = 1 << 16


class StreamDraft:
    """One stream, in one run of the code. `key` is the same in each replay, and `mark` the step's last."""

    def __init__(
        self, name: str, attempt: int, key: str, mark: StreamMarked | None, *, is_replay: bool
    ) -> None:
        self.name = name
        self._key = key
        self._mark = mark
        self._attempt = max(attempt, mark.attempt + 1) if mark else attempt
        self._restarts = mark is not None
        """Whether the next batch is the first of an attempt that replaces another."""
        self._repeated = mark if mark and is_replay and mark.key == key else None
        """While items are held back, the mark of those that they may repeat."""
        self._chunks: list[tuple[bytearray, int]] = []
        """The items that have not been taken: their JSON with commas between, and how many they are."""
        self._count = 0
        self._digest = blake2b(digest_size=8)

    @property
    def has_news(self) -> bool:
        return bool(self._chunks) and self._repeated is None

    @property
    def is_stale(self) -> bool:
        return self._restarts and not self._count and self._repeated is None

    def add(self, item: bytes, *, is_replaying: bool) -> None:
        """Take the JSON of the next item."""
        if (earlier := self._repeated) and self._count == earlier.count:  # They differed, during a replay.
            self._decide(is_repeat=not is_replaying)
        if self._chunks and len(self._chunks[-1][0]) < _BATCH_BYTES:
            data, count = self._chunks.pop()
            data += b"," + item
            self._chunks.append((data, count + 1))
        else:
            self._chunks.append((bytearray(item), 1))
        self._count += 1
        self._digest.update(item + b"\n")
        if (earlier := self._repeated) and self._count == earlier.count:
            is_same = self._digest.hexdigest() == earlier.digest
            if is_same or not is_replaying:
                self._decide(is_repeat=is_same)

    def stop_repeating(self) -> None:
        """The code has got past all that it did before. If it has written less, that is a new attempt."""
        if self._repeated and self._count:
            self._decide(is_repeat=self._count == self._repeated.count)

    def take(self, *, is_replayable: bool) -> tuple[list[Batch], StreamMarked | None]:
        """Return what to append. Code that has run no steps is never replayed, so one mark does for it."""
        if self._repeated or not self._count:
            return [], None
        batches = [
            Batch(b"[%b]" % bytes(data), count, self._attempt, self._restarts and index == 0)
            for index, (data, count) in enumerate(self._chunks)
        ]
        self._chunks, self._restarts = [], False
        mark = StreamMarked(self._attempt)
        if is_replayable:
            mark = StreamMarked(self._attempt, self._key, self._count, self._digest.hexdigest())
        before, self._mark = self._mark, mark
        return batches, None if mark == before else mark

    def _decide(self, *, is_repeat: bool) -> None:
        assert self._repeated is not None
        if is_repeat:
            self._attempt, self._restarts, self._chunks = self._repeated.attempt, False, []
        self._repeated = None
