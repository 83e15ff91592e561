"""A client's connection. uvicorn by itself waits for a request for ever, and takes headers of any size."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SECONDS_BETWEEN_LOOKS = 5
_LONGEST_HEAD = 1 << 16  # bytes


class Connection(HttpToolsProtocol):
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look(self, before: Any) -> None:
        """It is closed once two looks find it the client's turn, to ask or to read, after the same request."""
        is_clients_turn = not self.cycle or self.cycle.response_started or self.transport.get_write_buffer_size()
        now = [self.cycle] if is_clients_turn else None
        if now and now == before:
            self.transport.abort()
        else:
            self._next_look = self.loop.call_later(_SECONDS_BETWEEN_LOOKS, self._look, now)

    def data_received(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _LONGEST_HEAD:
            self.send_400_response(f"the headers are larger than {_LONGEST_HEAD:,} bytes")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
