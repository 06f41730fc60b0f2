"""fairseq-train with an injected fault: `faulty_train.py FAULT FLAGS...`.

The fault is injected at import time, so that it also applies to spawned workers, which import this module again.
"""

import errno
import os
import resource
import shutil
import signal
import sys
import time
from functools import partial

import torch
import torch.distributed as dist

from fairseq.cli.main import run_program
from fairseq.inference.engine import Engine
from fairseq.models.stacks import TransformerEncoder


def limit_memory(max_sentences):
    """Make rank 1 run out of memory on batches of more than `max_sentences`.

    The error is raised during the backward pass, after the decoder's gradients have been accumulated.
    """
    original_forward = TransformerEncoder.forward

    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError

    def forward_with_limit(self, source, **keywords):
        states = original_forward(self, source, **keywords)
        if states.requires_grad and dist.get_rank() == 1 and len(source.layout.lengths) > max_sentences:
            states.register_hook(raise_out_of_memory)
        return states

    TransformerEncoder.forward = forward_with_limit


def delay_fsync():
    os.fsync = lambda _: time.sleep(0.03)


def send_sigterm_during_validation():
    original_search = Engine.generate

    def search_after_sigterm(*arguments):
        if not dist.is_initialized() or dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_search(*arguments)

    Engine.generate = search_after_sigterm


def log_all_reduce_sizes():
    """Write the element count of every all-reduced tensor to stderr."""
    original_all_reduce = dist.all_reduce

    def all_reduce_with_logging(tensor):
        os.write(2, f"{tensor.numel()}\n".encode())
        original_all_reduce(tensor)

    dist.all_reduce = all_reduce_with_logging


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))


def fail_copy_with_enospc():
    def copy_partially(source, target):
        target.write_bytes(source.read_bytes()[:1000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(source), None, str(target))

    shutil.copyfile = copy_partially


FAULTS = {
    "out_of_memory_on_large_batches": partial(limit_memory, max_sentences=10),
    "out_of_memory_on_all_batches": partial(limit_memory, max_sentences=0),
    "sigterm_during_validation": send_sigterm_during_validation,
    "slow_fsync": delay_fsync,
    "log_all_reduce_sizes": log_all_reduce_sizes,
    "file_size_limit": limit_file_size,
    "enospc_during_copy": fail_copy_with_enospc,
}

FAULTS[sys.argv[1]]()

if __name__ == "__main__":
    sys.exit(run_program("train", sys.argv[2:]))
