"""A semaphore whose waiters go by rank."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeAlias

Rank: TypeAlias = tuple[int, ...]


class PrioritySemaphore:
    """Gives its slots to the lowest rank, and among equals to whoever came first. It is for one loop."""

    def __init__(self, slots: int = 1) -> None:
        self._free = slots
        self._waiting: list[tuple[Rank, int, asyncio.Future[None]]] = []
        self._tickets = itertools.count()

    async def acquire(self, rank: Rank) -> None:
        if self._free:
            self._free -= 1
            return
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._tickets), granted))
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            granted = heapq.heappop(self._waiting)[2]
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._free += 1

    @asynccontextmanager
    async def hold(self, rank: Rank) -> AsyncIterator[None]:
        """Hold a slot for a block."""
        await self.acquire(rank)
        try:
            yield
        finally:
            self.release()

    def has_waiter_before(self, rank: Rank) -> bool:
        """Return whether some waiter has a lower rank than this."""
        while self._waiting and self._waiting[0][2].cancelled():
            heapq.heappop(self._waiting)
        return bool(self._waiting) and self._waiting[0][0] < rank
