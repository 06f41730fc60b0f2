"""CTranslate2 int8 behind fairseq-serve's HTTP stack: `python -m scripts.benchmark.peer_server JSON`.

It does less for each request than fairseq-serve: no keys, limits, metrics or sentence splitting.
"""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from fairseq.config.server import LimitsConfig
from fairseq.server.connections import create_listener, format_url, run_http_server
from scripts.benchmark import jobs, peer_published


class BatchingApplication:
    """Each worker translates the waiting sentences in one call, up to `max_sentences`. With 1, a request is a call."""

    def __init__(self, translate: jobs.TranslateFunction, worker_count: int, max_sentences: int) -> None:
        self._translate, self._max_sentences = translate, max_sentences
        self._executor, self._idle_worker_count = ThreadPoolExecutor(worker_count), worker_count
        self._waiting: list[tuple[str, asyncio.Future[str]]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._waiting.append(((await Request(scope, receive).json())["q"], future))
        loop.call_soon(self._start_call)  # after the other requests that have already arrived
        await JSONResponse({"translatedText": await future})(scope, receive, send)

    def _start_call(self) -> None:
        if not (self._waiting and self._idle_worker_count):
            return
        batch, self._waiting = self._waiting[: self._max_sentences], self._waiting[self._max_sentences :]

        def finish_call(call: asyncio.Future[list[str]]) -> None:
            for (_, future), translation in zip(batch, call.result(), strict=True):
                future.set_result(translation)
            self._idle_worker_count += 1
            self._start_call()

        self._idle_worker_count -= 1
        call = asyncio.get_running_loop().run_in_executor(self._executor, self._translate, [text for text, _ in batch])
        call.add_done_callback(finish_call)


def serve_model(
    converted_model: str,
    t5_model: str | None,
    beam: int,
    worker_count: int,
    thread_count: int,
    max_sentences: int,
    batch_size: int,
) -> None:
    """CTranslate2 sorts a call's sentences by length, and divides them into batches of `batch_size`."""
    translator = jobs.load_ctranslate2(converted_model, worker_count, thread_count)
    if t5_model:
        translate = peer_published.create_t5_translator(t5_model, translator, batch_size, beam)
    else:
        translate = jobs.create_recipe_translator(translator, batch_size)
    with create_listener("127.0.0.1", 0) as listener:
        print(f"serving at {format_url(listener)}", flush=True)
        # Twice as many calls as workers, so that no worker is idle between two calls.
        call_count = 2 * worker_count if max_sentences == 1 else worker_count
        run_http_server(BatchingApplication(translate, call_count, max_sentences), listener, LimitsConfig())


if __name__ == "__main__":
    serve_model(**json.loads(sys.argv[1]))
