"""Reading a response's body up to a limit, however well it is compressed.

httpx unpacks all that it is given at once. So each layer of compression is unpacked by itself, from
slices so short that none can grow to more than some megabytes, and its output is counted.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from flowkit.workspace.errors import ResponseTooLarge
from flowkit.workspace.http.deadline import Deadline
from flowkit.workspace.http.grants import origin_of

MAX_RESPONSE_BYTES = 64 << 20

_SLICE_BYTES = {"gzip": 4096, "deflate": 4096, "zstd": 128, "br": 8}
_MOST_LAYERS = 4
_STATUSES_WITHOUT_BODY = (204, 304)


class BodyLimit:
    """The bytes that one call may hold. The bodies of its redirects count, since they stay in its history."""

    def __init__(self, most: int) -> None:
        if not isinstance(most, int) or isinstance(most, bool) or most < 0:
            raise ValueError(f"max_bytes must be a whole number of bytes, not {most!r}")
        self.most = most
        self.used = 0


class LimitedResponse(httpx.Response):
    """A response that raises `ResponseTooLarge` while it is being read. After that it is like any other."""

    def __init__(self, response: httpx.Response, limit: BodyLimit, deadline: Deadline) -> None:
        super().__init__(
            response.status_code,
            headers=response.headers,
            stream=response.stream,
            extensions=response.extensions,
        )
        self._limit = limit
        self._deadline = deadline

    def __getstate__(self) -> dict[str, Any]:
        # A deadline holds a lock, which can be neither pickled nor copied.
        return {name: value for name, value in super().__getstate__().items() if name != "_deadline"}

    def iter_bytes(self, chunk_size: int | None = None) -> Iterator[bytes]:
        if self.is_stream_consumed:
            yield from super().iter_bytes(chunk_size)
            return
        self._check_stated_length()
        chunks = self.iter_raw()
        for encoding in self._layers():
            chunks = self._decoding(encoding, self._sliced(chunks, _SLICE_BYTES[encoding])).iter_bytes()
        for chunk in chunks:
            self._limit.used += len(chunk)
            self._check(self._limit.used)
            yield chunk

    async def aiter_bytes(self, chunk_size: int | None = None) -> AsyncIterator[bytes]:
        if self.is_stream_consumed:
            async for chunk in super().aiter_bytes(chunk_size):
                yield chunk
            return
        self._check_stated_length()
        chunks = self.aiter_raw()
        for encoding in self._layers():
            chunks = self._decoding(encoding, self._asliced(chunks, _SLICE_BYTES[encoding])).aiter_bytes()
        async for chunk in chunks:
            self._limit.used += len(chunk)
            self._check(self._limit.used)
            yield chunk

    def _layers(self) -> list[str]:
        """Return the compressions of the body, in the order in which to undo them."""
        names = [name.lower() for name in self.headers.get_list("content-encoding", split_commas=True)]
        layers = [name for name in reversed(names) if name in _SLICE_BYTES]
        if len(layers) > _MOST_LAYERS:
            message = f"the response is compressed more than {_MOST_LAYERS} times over"
            raise httpx.DecodingError(message, request=self.request)
        return layers

    def _decoding(self, encoding: str, content: Iterator[bytes] | AsyncIterator[bytes]) -> httpx.Response:
        # A response is the only public way to httpx's decoders.
        return httpx.Response(
            200, headers={"content-encoding": encoding}, content=content, request=self.request
        )

    def _sliced(self, chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
        # A decoder's input is counted too, since it can go on for ever and unpack to nothing.
        total = 0
        for chunk in chunks:
            total += len(chunk)
            self._check(total)
            for start in range(0, len(chunk), size):
                self._deadline.remaining()  # Unpacking can take long without touching the socket.
                yield chunk[start : start + size]

    async def _asliced(self, chunks: AsyncIterator[bytes], size: int) -> AsyncIterator[bytes]:
        total = 0
        async for chunk in chunks:
            total += len(chunk)
            self._check(total)
            for start in range(0, len(chunk), size):
                yield chunk[start : start + size]
                await asyncio.sleep(0)  # Unpacking must not keep the deadline or other runs waiting.

    def _check_stated_length(self) -> None:
        length = self.headers.get("content-length", "")
        if (
            length.isdecimal()
            and self.request.method != "HEAD"
            and self.status_code not in _STATUSES_WITHOUT_BODY
        ):
            self._check(int(length))

    def _check(self, size: int) -> None:
        if size > self._limit.most:
            raise ResponseTooLarge(origin_of(self.request.url), self._limit.most)
