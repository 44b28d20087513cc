"""Following a run's stream: read a page, and sleep until a writer commits or the run ends."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator
from typing import TypeVar

from flowkit.engine.embedded import EmbeddedWorker
from flowkit.runs.streams import StreamCursor, StreamItem
from journal import Journal
from journal.errors import ConnectionLost

T = TypeVar("T")


def follow_stream(worker: EmbeddedWorker, cursor: StreamCursor[T], *, wait: bool) -> Generator[StreamItem[T]]:
    with worker.journal.watch(*cursor.topics) as watch:
        while True:
            yield from _next_page(worker.journal, cursor)
            if cursor.has_ended or (cursor.is_caught_up and not wait):
                return
            if cursor.is_caught_up:
                worker.wait_for_news(watch, cursor.run, cursor.position)


async def afollow_stream(
    worker: EmbeddedWorker, cursor: StreamCursor[T], *, wait: bool
) -> AsyncGenerator[StreamItem[T]]:
    with worker.journal.watch(*cursor.topics) as watch:
        while True:
            for item in _next_page(worker.journal, cursor):
                yield item
            if cursor.has_ended or (cursor.is_caught_up and not wait):
                return
            if cursor.is_caught_up:
                await worker.await_news(watch, cursor.run, cursor.position)
            else:
                await asyncio.sleep(0)


def _next_page(journal: Journal, cursor: StreamCursor[T]) -> Iterator[StreamItem[T]]:
    try:
        with journal.read() as tx:
            return cursor.next_page(tx)
    except ConnectionLost:  # Each page has a snapshot of its own, so another serves as well.
        with journal.read() as tx:
            return cursor.next_page(tx)
