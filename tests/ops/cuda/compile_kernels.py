"""Compile the kernels for a GPU on a machine without one: `compile_kernels.py CAPABILITY PRECISION HEAD_DIM ARCH`.

Nothing is launched. Each output line has a kernel's name and its bytes of shared memory.
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from random_models import ROUTES, T5_SIZES, attach_random_adapters, build_random_model, create_trainer, draw_examples
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fairseq.config.inference import SearchConfig
from fairseq.generation.device_search.scheduler import SearchScheduler
from fairseq.generation.search_types import SearchRequest
from fairseq.ops import selection
from fairseq.text.dictionary import SPECIAL_SYMBOLS, Dictionary

target, precision, head_dim = GPUTarget("cuda", int(sys.argv[1]), 32), getattr(torch, sys.argv[2]), int(sys.argv[3])
compiled, run_kernel = {}, JITFunction.run


def compile_only(function, *arguments, **options):
    kernel = run_kernel(function, *arguments, **options | {"warmup": True})
    compiled[kernel.hash] = kernel


triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
JITFunction.run, selection._find_cuda_obstacle = compile_only, lambda *_: None
sizes = (T5_SIZES if sys.argv[4] == "t5" else {}) | {"encoder_embed_dim": head_dim}
model = build_random_model("cuda", 0, 10_000, precision, dropout=0.1, **sizes).train()
trainer = create_trainer(model)
gradients = trainer._compute_gradients(draw_examples(0, 100), [np.arange(3)], 1)
trainer._enqueue_step(gradients, 0.0, False)
scheduler, specials = SearchScheduler(model.eval(), 5), Dictionary(SPECIAL_SYMBOLS).specials
routes = ROUTES[1], attach_random_adapters(model, ROUTES[2], 16)
requests = [SearchRequest(np.array([4, 2]), np.zeros(0, np.int64), (), route) for route in routes]
scheduler.submit(requests, SearchConfig(max_len_b=0), lambda _: (specials, None))
scheduler.step()
for kernel in compiled.values():
    print(kernel.name, kernel.metadata.shared)
