"""One decoding step's attention over a paged cache that is never reordered. A program takes one slot's beams."""

import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.backend import Scoring
from fairseq.ops.cuda.kernels.heads import (
    add_bias,
    get_bias_arguments,
    get_head_constants,
    load_head,
    multiply,
    store_head,
    update_softmax,
)
from fairseq.ops.cuda.kernels.launch import launch
from fairseq.ops.cuda.kernels.slot_columns import COUNTER_COUNT, IS_DONE, PAGE_SIZE, POSITION, SOURCE_LENGTH
from fairseq.ops.layout import PagedLayout

_WARP_COUNTS = {2: 2, 4: 8}  # by element size: float32 does not use tensor cores, and spills registers with fewer


@triton.jit(do_not_specialize=["max_pages", "max_length"])
def _paged_attention(
    Projected, Pool, Out, Slots, Counters, PageTable, Ancestors, max_pages, max_length, scale,
    Bias, Buckets, max_distance,
    BEAM: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    STRIDE: tl.constexpr = WIDTH if Ancestors is None else 3 * WIDTH
    head, beams = tl.program_id(1), tl.arange(0, 16)
    rows, mask = tl.program_id(0) * BEAM + beams, beams < BEAM
    q = load_head(Projected, rows, mask, STRIDE, head, HEAD_DIM, BLOCK_D)
    slot = tl.load(Slots + tl.program_id(0))
    counters, pages = Counters + slot * COUNTER_COUNT, PageTable + slot * max_pages
    is_active, key_count = tl.load(counters + IS_DONE) == 0, tl.load(counters + SOURCE_LENGTH)
    if Ancestors is None:
        maximum, total = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32)
        output = tl.zeros([16, BLOCK_D], tl.float32)
    else:
        # Key number position * BEAM + beam lies in the pages after the source's. The softmax starts from the new key.
        pages += tl.cdiv(key_count, PAGE_SIZE)
        key_count = tl.load(counters + POSITION) * BEAM
        new_keys, is_stored = key_count + beams, beams < tl.where(is_active, BEAM, 0)
        pool_rows = tl.load(pages + new_keys // PAGE_SIZE, is_stored, other=0) * PAGE_SIZE + new_keys % PAGE_SIZE
        new_k = load_head(Projected + WIDTH, rows, mask, STRIDE, head, HEAD_DIM, BLOCK_D)
        new_v = load_head(Projected + 2 * WIDTH, rows, mask, STRIDE, head, HEAD_DIM, BLOCK_D)
        store_head(Pool, pool_rows, is_stored, 2 * WIDTH, head, new_k, HEAD_DIM, BLOCK_D)
        store_head(Pool + WIDTH, pool_rows, is_stored, 2 * WIDTH, head, new_v, HEAD_DIM, BLOCK_D)
        maximum, total = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1) * scale, tl.full([16], 1.0, tl.float32)
        maximum = add_bias(maximum, Bias, Buckets, max_distance, tl.zeros([16], tl.int32), head, HEADS)
        output = new_v.to(tl.float32)
    for page in range(0, tl.where(is_active, tl.cdiv(key_count, PAGE_SIZE), 0)):
        keys = page * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
        page_rows = tl.load(pages + page) * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
        key_mask = keys < key_count
        visible = mask[:, None] & key_mask[None, :]
        if Ancestors is not None:
            ancestors = Ancestors + (slot * BEAM + beams[:, None]) * max_length + keys[None, :] // BEAM
            visible &= tl.load(ancestors, visible, other=-1) == keys[None, :] % BEAM
            key_mask = tl.max(visible.to(tl.int32), 0) > 0  # keys of abandoned beams are not read
        k = load_head(Pool, page_rows, key_mask, 2 * WIDTH, head, HEAD_DIM, BLOCK_D)
        v = load_head(Pool + WIDTH, page_rows, key_mask, 2 * WIDTH, head, HEAD_DIM, BLOCK_D)
        distances = (keys // BEAM - key_count // BEAM)[None, :]
        scores = add_bias(multiply(q, tl.trans(k)) * scale, Bias, Buckets, max_distance, distances, head, HEADS)
        weights, factor, maximum, total = update_softmax(scores, visible, maximum, total)
        output = output * factor[:, None] + multiply(weights, v)
    store_head(Out, rows, mask, WIDTH, head, output / tl.maximum(total, 1e-30)[:, None], HEAD_DIM, BLOCK_D)


def attend_paged(
    projected: Tensor, pool: Tensor, layout: PagedLayout, heads: int, scoring: Scoring, is_self_attention: bool
) -> Tensor:
    """`projected` holds the queries and, in self-attention, the keys and values to append to `pool`."""
    width, (_, beam, max_length) = pool.shape[1] // 2, layout.ancestors.shape
    output = projected.new_empty(len(projected), width)
    tables = layout.slots, layout.counters, layout.page_table, layout.ancestors if is_self_attention else None
    scalars = (
        layout.page_table.shape[1],
        max_length,
        scoring.get_scale(width // heads),
        *get_bias_arguments(scoring.bias),
    )
    constants = {"num_warps": _WARP_COUNTS[pool.itemsize], "num_stages": 1} | get_head_constants(width, heads)
    grid = len(layout.slots), heads
    launch(_paged_attention, grid, projected.contiguous(), pool, output, *tables, *scalars, BEAM=beam, **constants)
    return output
