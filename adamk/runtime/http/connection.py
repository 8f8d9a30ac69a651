"""What adamk adds to uvicorn's handling of a connection."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from adamk.runtime.http.routes import AppState, shed

_FRAMING = (b"content-length", b"transfer-encoding")
_TOO_MANY = b"HTTP/1.1 429 Too Many Requests\r\n"


class Connection(H11Protocol):
    """uvicorn would wait for ever for a first request, for the rest of its headers, and for a client to read.

    Such a connection is idle. It is dropped in time, and when there are too many, the one that has been idle longest.
    """

    state: AppState
    idle: dict["Connection", asyncio.TimerHandle]
    most_idle: int

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update()

    def data_received(self, data: bytes) -> None:
        if refusal := self._refusal(data):
            self.transport.write(refusal)
            self.transport.close()
            return
        super().data_received(data)
        self._update()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._forget()
        self._update()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._forget()

    def _refusal(self, data: bytes) -> bytes | None:
        """The 429 for a whole request that is shed. Through uvicorn's task and the app, it would take much longer."""
        dispatcher = self.state.dispatcher
        if not (dispatcher and dispatcher.shedder.is_shedding):
            return None
        if self.conn.their_state is not h11.IDLE or self.conn.trailing_data[0]:
            return None
        head, _, body = data.partition(b"\r\n\r\n")
        (parser := h11.Connection(h11.SERVER)).receive_data(head + b"\r\n\r\n")
        try:
            request = parser.next_event()
        except h11.RemoteProtocolError:
            return None
        if not isinstance(request, h11.Request) or request.method != b"POST":
            return None
        headers = list(request.headers)
        # Closing on bytes that are unread, or yet to come, would reset the connection.
        if [it for it in headers if it[0] in _FRAMING] != [(b"content-length", b"%d" % len(body))]:
            return None
        if not (response := shed(self.state, request.target.decode(), headers, len(body))):
            return None
        lines = (b"%b: %b\r\n" % it for it in (*self.server_state.default_headers, *response.raw_headers))
        return b"".join([_TOO_MANY, *lines, b"\r\n", response.body])

    def _update(self) -> None:
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            self._forget()
        elif self not in self.idle and self in self.connections:
            self.idle[self] = self.loop.call_later(self.timeout_keep_alive, self._drop)
            if len(self.idle) > self.most_idle:
                next(iter(self.idle))._drop()

    def _forget(self) -> None:
        if timer := self.idle.pop(self, None):
            timer.cancel()

    def _drop(self) -> None:
        self._forget()
        self.transport.abort()
