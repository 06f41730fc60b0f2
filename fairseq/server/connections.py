"""Listening for connections, with the limits that uvicorn lacks: the size of the headers, and a client's time."""

import asyncio
import json
import signal
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fairseq.config.server import LimitsConfig
from fairseq.errors import UserError
from fairseq.utils.signals import handle_signals

MAX_HEADER_BYTES = 56 * 1024  # with the request line. httptools cannot parse a URL of 64 KiB.
_SLICE_BYTES = 4096  # the granularity of that limit


def _format_header_refusal() -> bytes:
    """The path is unknown, so the body has the error keys of both protocols."""
    message = f"the URL and the headers exceed the limit of {MAX_HEADER_BYTES:,} bytes; send long texts in the body"
    body = json.dumps({"error": message, "message": message})
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
    return f"HTTP/1.1 413 Content Too Large\r\n{headers}\r\n\r\n{body}".encode()


class _LimitedProtocol(HttpToolsProtocol):
    """While no request is in progress, a timer runs that aborts the connection, whatever the client still sends."""

    _header_bytes = 0  # received since the parser last completed the headers or a part of the body
    _is_refused = False
    _abort_timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_abort_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._abort_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        for offset in range(0, len(data), _SLICE_BYTES):
            if self._is_refused or self.transport.is_closing():
                return
            self._header_bytes += len(data_slice := data[offset : offset + _SLICE_BYTES])
            super().data_received(data_slice)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse_headers()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._abort_timer.cancel()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._start_abort_timer()
        super().on_response_complete()

    def _start_abort_timer(self) -> None:
        self._abort_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)

    def _refuse_headers(self) -> None:
        self._is_refused = True
        if self.cycle and not self.cycle.response_complete:
            self.transport.abort()
        else:  # closing with unread input would reset the connection before the client reads the response
            self.transport.write(_format_header_refusal())
            self.transport.write_eof()


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgment of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run_http_server(application: ASGIApp, listener: socket.socket, limits: LimitsConfig) -> None:
    """Serve until SIGTERM or SIGINT. Then close `listener`, and return when the accepted requests have finished."""
    config = uvicorn.Config(
        application,
        http=_LimitedProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,  # a query string has texts and keys
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.client_timeout,
        timeout_graceful_shutdown=limits.drain_timeout,
    )
    server = uvicorn.Server(config)
    # After draining, uvicorn raises the signal again for the previous handler, which would exit with an error status.
    with handle_signals([signal.SIGTERM], lambda *_: setattr(server, "should_exit", True)):
        server.run([listener])
