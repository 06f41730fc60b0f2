"""What a graph needs, which the interpreter cannot see: kernels that compile, and functions that can be replayed."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CUDA_DEVICE, ROOT, run_process
from random_models import ROUTES, attach_random_adapters, build_random_model, create_trainer, draw_examples
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from triton.runtime.jit import KernelInterface

from fairseq.config.inference import SearchConfig
from fairseq.generation.device_search.scheduler import SearchScheduler
from fairseq.generation.search_types import SearchRequest
from fairseq.ops.cuda.graphs import GraphCache, get_capacities
from fairseq.text.dictionary import SPECIAL_SYMBOLS, Dictionary

KERNELS = """_step_adam _advance_beams _apply_bottlenecks _attention_backward _attention_forward _cross_entropy _draw_gate
    _paged_attention _project_down _project_up _sum_columns _summarize_logits residual_backward residual_forward""".split()
HOST_TRANSFERS = ("_local_scalar_dense", "lift_fresh", "nonzero", "is_nonzero", "equal")


class OperationRecorder(TorchDispatchMode):
    """Each operation with its Python arguments, and its tensors' shapes and dtypes."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def record(self, name, *arguments):
        described = tree_map(lambda value: (value.shape, value.dtype) if torch.is_tensor(value) else value, arguments)
        self.operations.append((name, described))

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.record(function.overloadpacket.__name__, arguments, keywords)
        return function(*arguments, **keywords or {})


@contextmanager
def record_graphs(monkeypatch):
    """{key: the operations of each call}. Every call runs its own function, and kernels are recorded, not launched."""
    calls, recorders = {}, [OperationRecorder()]

    def run(_, key, function, inputs):
        recorders.append(OperationRecorder())
        with recorders[-1]:
            result = function()
        calls.setdefault((key, *(tensor.shape for tensor in inputs)), []).append(recorders.pop().operations)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(GraphCache, "run", run)
        patch.setattr(
            KernelInterface,
            "__getitem__",
            lambda kernel, grid: (
                lambda *arguments, **keywords: recorders[-1].record(kernel.__name__, grid, arguments, keywords)
            ),
        )
        yield calls


def assert_replayable(runs):
    """The first run may differ, because it prepares the weights."""
    assert len(runs) >= 3
    assert all(run == runs[1] for run in runs[2:])
    assert [name for name, _ in runs[1] if name in HOST_TRANSFERS] == []


@pytest.mark.parametrize("checkpoints_activations", [False, True])
def test_different_batches_give_the_same_operations(monkeypatch, checkpoints_activations):
    model = build_random_model("cuda", 0, 30, torch.float16, dropout=0.1).train()
    model.encoder.checkpoints_activations = model.decoder.checkpoints_activations = checkpoints_activations
    trainer, corpus = create_trainer(model), draw_examples(0, 30)
    with record_graphs(monkeypatch) as calls:
        for number, batch in enumerate([np.arange(0, 7), np.arange(7, 13), np.arange(13, 20), np.arange(2, 10)]):
            trainer._enqueue_step(trainer._compute_gradients(corpus, [batch], number), 0.1, stop_requested=False)
    assert_replayable(max(calls.values(), key=len))


def test_different_search_steps_give_the_same_operations(monkeypatch):
    scheduler, specials = SearchScheduler(build_random_model("cuda", 0, 30), 2), Dictionary(SPECIAL_SYMBOLS).specials
    with record_graphs(monkeypatch) as calls:
        for length in range(2, 5):
            requests = [SearchRequest(np.full(length, 4), np.zeros(0, np.int64), (), route) for route in ROUTES]
            scheduler.submit(requests, SearchConfig(beam=2, lenpen=length), lambda _: (specials, None))
            scheduler.step()
    assert len(calls) == 4  # the encoder, and steps for 4, 8 and 12 slots
    for runs in calls.values():
        assert_replayable(runs)


def test_packed_adapters_come_and_go_without_a_new_graph(monkeypatch):
    model, specials = build_random_model("cuda", 0, 30), Dictionary(SPECIAL_SYMBOLS).specials
    scheduler = SearchScheduler(model, 2)
    with record_graphs(monkeypatch) as calls:
        for size in (4, 40, None, 16):
            route = attach_random_adapters(model, ROUTES[0], size) if size else ROUTES[0]
            request = SearchRequest(np.full(3, 4), np.zeros(0, np.int64), (), route)
            ids = scheduler.submit([request], SearchConfig(beam=2), lambda _: (specials, None))
            scheduler.step()
            scheduler.cancel(ids)
    assert len(calls) == 2  # the encoder and the step
    for runs in calls.values():
        assert_replayable(runs)
        assert "_project_up" in dict(runs[-1])


def test_out_of_memory_releases_graphs_before_splitting_the_batch(monkeypatch, caplog):
    """Memory holds either the graphs' pool or one eager pass."""
    model, corpus = build_random_model("cuda", 0, 30).train(), draw_examples(0, 30)
    trainer, graphs, run_eagerly = create_trainer(model), model.backend._graphs, GraphCache._run_on_stream
    small, large = np.arange(2), np.arange(16)
    for number in (1, 2):
        trainer._compute_gradients(corpus, [small], number)

    def run_if_memory_is_free(cache, function):
        if any(cache._graphs.values()):
            raise torch.OutOfMemoryError
        return run_eagerly(cache, function)

    monkeypatch.setattr(GraphCache, "_run_on_stream", run_if_memory_is_free)
    assert trainer._compute_gradients(corpus, [small, large], 3).failure is None
    assert "splitting batches" not in caplog.text
    assert list(graphs._graphs.values()) == [None, None], "both can now be captured without an eager pass"


def test_capacities_bound_graph_count_and_padding():
    capacities = {count: get_capacities([count])[0] for count in range(1, 40_000)}
    assert all(count <= capacity <= max(1.25 * count, 64) for count, capacity in capacities.items())
    assert len(set(capacities.values())) < 40
    assert get_capacities([3000, 2000, 1500, 20]) == (3072, 3072, 1536, 768)


if CUDA_DEVICE.type != "cuda":  # on a GPU, the other tests compile them

    @pytest.mark.parametrize("arguments", ["90 bfloat16 128 transformer", "80 float32 256 t5"])
    def test_the_kernels_compile_and_fit_in_shared_memory(arguments):
        environment = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
        script = Path(__file__).with_name("compile_kernels.py")
        lines = [
            line.split()
            for line in run_process([sys.executable, script, *arguments.split()], env=environment).stdout.splitlines()
        ]
        assert {name for name, _ in lines} == set(KERNELS)
        assert max(int(size) for _, size in lines) <= 99 * 1024  # the limit of compute capabilities 8.6 and 8.9
