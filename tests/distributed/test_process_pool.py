"""Result order and error propagation in the process pool."""

import multiprocessing.connection
import os
import signal
import time

import pytest

from fairseq.distributed.pool import ProcessPool, map_in_subprocesses
from fairseq.errors import UserError


def test_worker_killed_during_a_response_raises_user_error():
    def send_partial_response(connection, _):
        os.write(connection.fileno(), (1000).to_bytes(4) + b"partial")
        os.kill(os.getpid(), signal.SIGKILL)

    def patch_worker_connection(_):
        multiprocessing.connection.Connection.send_bytes = send_partial_response

    with pytest.raises(UserError, match="killed by SIGKILL"):
        list(map_in_subprocesses(patch_worker_connection, [0], 2))


def test_pool_preserves_order_and_is_reusable_after_an_error():
    def divide_after_delay(divisor):
        time.sleep(divisor % 3 / 500)
        return 60 // divisor

    pool = ProcessPool(lambda _: divide_after_delay, 3, "fork")
    with pytest.raises(ZeroDivisionError):
        list(pool.map([1, 0, 2, 3, 4]))
    assert list(pool.map(range(1, 40))) == [60 // divisor for divisor in range(1, 40)]
    pool.close()
