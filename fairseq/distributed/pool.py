"""A pool of worker processes that never outlive their parent, and whose unexpected exit is an error.

The standard library's pools share one result pipe, and block forever if a worker is killed while writing to it.
Here each worker has its own pipe, so its exit is always an end-of-file.
"""

import atexit
import multiprocessing
import pickle
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Literal

from fairseq.distributed.processes import describe_exit, exit_with_parent, start_process
from fairseq.errors import UserError, get_user_message

# Called once in each worker, with its index. It returns the function that the worker applies to each item.
Initializer = Callable[[int], Callable[[Any], Any]]


class ProcessPool:
    """Workers start with the first `map`, and again after one that did not finish."""

    def __init__(self, initializer: Initializer, worker_count: int, start_method: Literal["fork", "spawn"]) -> None:
        self._initializer, self._worker_count = initializer, worker_count
        self._context: Any = multiprocessing.get_context(start_method)
        self._workers: dict[Connection, BaseProcess] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _kill_workers, self._workers)
        atexit.register(_kill_workers, self._workers)  # before multiprocessing's handler, whose SIGTERM may be ignored

    def map(self, items: Iterable[Any]) -> Generator[Any]:
        """Yield the result for each of `items`, in order. The pool is locked until the generator ends or is closed."""
        with self.reserve_workers():
            yield from self._dispatch(enumerate(map(pickle.dumps, items)))

    @contextmanager
    def reserve_workers(self) -> Iterator[list[Callable[[Any], Any]]]:
        """Yield a function for each worker, which returns its result for an item. The pool is locked until exit."""
        with self._lock:
            try:
                if not self._workers:
                    self._start_workers()
                yield [partial(self._call_worker, connection) for connection in self._workers]
            except BaseException:
                self.close()  # the pipes may hold results, or parts of them, that the next call must not read
                raise

    def _call_worker(self, connection: Connection, item: Any) -> Any:
        request = pickle.dumps(item)
        with self._detect_exit(connection):
            connection.send_bytes(request)
            response = connection.recv_bytes()
        return _load_result(response)

    def close(self) -> None:
        _kill_workers(self._workers)

    def _start_workers(self) -> None:
        for index in range(self._worker_count):
            connection, worker_connection = self._context.Pipe()
            with worker_connection:
                arguments = self._initializer, index, worker_connection
                self._workers[connection] = self._context.Process(target=_serve_items, args=arguments, daemon=True)
                start_process(self._workers[connection])

    def _dispatch(self, requests: Iterator[tuple[int, bytes]]) -> Iterator[Any]:
        """Only idle workers are sent a request, so that neither end of a pipe blocks the other."""
        idle_connections, next_index, request = list(self._workers), 0, next(requests, None)
        index_by_connection: dict[Connection, int] = {}
        responses: dict[int, bytes] = {}
        while request or index_by_connection or responses:
            # The limit bounds the responses that accumulate behind a slow item.
            if request and idle_connections and request[0] < next_index + 4 * self._worker_count:
                with self._detect_exit(connection := idle_connections.pop()):
                    connection.send_bytes(request[1])
                index_by_connection[connection], request = request[0], next(requests, None)
            elif next_index in responses:
                yield _load_result(responses.pop(next_index))
                next_index += 1
            else:
                ready_connections = wait(list(index_by_connection))
                for connection in [connection for connection in index_by_connection if connection in ready_connections]:
                    with self._detect_exit(connection):
                        responses[index_by_connection.pop(connection)] = connection.recv_bytes()
                    idle_connections.append(connection)

    @contextmanager
    def _detect_exit(self, connection: Connection) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            process = self._workers[connection]
            process.join()
            raise UserError(f"a worker process {describe_exit(process.exitcode or 0)}") from None


def map_in_subprocesses[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Map over `items` in forked workers. They inherit `function`, so it may be a closure over large objects."""
    with closing(ProcessPool(lambda _: function, worker_count, "fork")) as pool:
        yield from pool.map(items)


def call_in_subprocess[Result](function: Callable[[], Result]) -> Result:
    """Run a long native call, during which Python would not handle Ctrl-C or SIGTERM."""
    (result,) = map_in_subprocesses(lambda _: function(), [None], 1)
    return result


def _load_result(response: bytes) -> Any:
    result, error = pickle.loads(response)
    if error:
        raise error
    return result


def _kill_workers(workers: dict[Connection, BaseProcess]) -> None:
    while workers:
        connection, process = workers.popitem()
        if process.pid:
            process.kill()
            process.join()
        connection.close()


def _serve_items(initializer: Initializer, index: int, connection: Connection) -> None:
    """A worker's main function. SIGINT stays blocked: the parent handles it, and kills the workers."""
    exit_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    function = None
    with suppress(EOFError, ConnectionError):  # the parent has exited
        while True:
            request = connection.recv_bytes()
            try:
                function = function or initializer(index)
                response = pickle.dumps((function(pickle.loads(request)), None))
            except Exception as error:
                if get_user_message(error) is None:
                    error.add_note(f"In worker process {index}:\n{traceback.format_exc()}")
                response = pickle.dumps((None, error))
            connection.send_bytes(response)
