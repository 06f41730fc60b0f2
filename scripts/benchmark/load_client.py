"""A minimal HTTP client for load tests. It shares the cores with the server, so it must cost little."""

import asyncio
import json
import re
import time
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")
_MAX_IDLE_SECONDS = 10  # less than the server's --client-timeout


class Reply(NamedTuple):
    status: int
    body: bytes


class ConnectionPool:
    """Opens a connection to the loopback port whenever none is idle."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[float, asyncio.StreamReader, asyncio.StreamWriter]] = []  # the most recent is last

    async def send_request(self, request: bytes) -> Reply:
        if self._idle and time.monotonic() - self._idle[-1][0] > _MAX_IDLE_SECONDS:
            self.close()
        reader, writer = self._idle.pop()[1:] if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(request)
        try:
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_CONTENT_LENGTH.findall(headers)[0]))
        except BaseException:
            writer.close()
            raise
        self._idle.append((time.monotonic(), reader, writer))
        return Reply(int(headers[9:12]), body)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[2].close()


def format_request(path: str, parameters: dict[str, Any] | None = None) -> bytes:
    """Return a POST request with `parameters` as JSON or, without them, a GET request."""
    body = json.dumps(parameters) if parameters else ""
    headers = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


async def measure_rate(port: int, requests: Sequence[bytes], client_count: int, warmup_count: int) -> float:
    """Return the replies per second to clients that each send the next of `requests` as soon as they have a reply.

    By Little's law, that is `client_count` over the mean latency. Unlike a count of replies in an interval, it is not
    distorted by replies that arrive in batches. Untimed requests before and after keep the load constant.
    """
    pool, latencies = ConnectionPool(port), list[float]()

    async def time_request(request: bytes) -> float:
        start_time = time.perf_counter()
        if (reply := await pool.send_request(request)).status != 200:
            raise RuntimeError(f"the server replied with status {reply.status}: {reply.body.decode()}")
        return time.perf_counter() - start_time

    async def run_client(queue: Iterator[tuple[int, bytes]]) -> None:
        while len(latencies) < len(requests):
            index, request = next(queue)
            latency = await time_request(request)
            if 0 <= index < len(requests):
                latencies.append(latency)

    await asyncio.gather(*map(time_request, requests[:warmup_count]))
    queue = enumerate(cycle(requests), -client_count)
    clients = [asyncio.create_task(run_client(queue)) for _ in range(client_count)]
    await next(asyncio.as_completed(clients))
    for client in clients:
        client.cancel()
    await asyncio.wait(clients)
    pool.close()
    return client_count * len(latencies) / sum(latencies)
