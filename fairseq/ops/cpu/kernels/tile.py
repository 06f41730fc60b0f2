"""The matmul microkernel: the innermost loop, specialized for the target's instruction set.

It operates on 32-bit words: one float32, two bfloat16 or four int8 values that are adjacent along the inner dimension.
The three precisions therefore share one layout, and differ only in the multiply-accumulate instruction.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fairseq.ops.cpu.kernels.simd import (
    FEATURES,
    FLOATS,
    LANES,
    VECTOR_TYPE,
    WORD,
    WORDS,
    emit_bfloat16_dot,
    emit_broadcast,
    emit_call,
    emit_prefetch,
    emit_shuffle,
)

# A tile of accumulators, [TILE_ROWS, TILE_COLUMNS], fills most of the vector registers.
TILE_ROWS = 6
_TILE_VECTORS = 4 if "avx512f" in FEATURES else 1
TILE_COLUMNS = _TILE_VECTORS * LANES
# The block size along the inner dimension. One block of a weight panel stays in the cache while all tiles read it.
BLOCK_WORDS = 256

# Without VNNI, AVX2 multiplies bytes only with vpmaddubsw, which writes a saturated 16-bit sum for each half word.
# Widening each result to 32 bits would halve the throughput, so the results of GROUP_WORDS words are added in 16 bits
# first. A *group* is the 16 elements in one such sum. The quantization scales keep all of this exact:
# - Weights are stored as unsigned bytes, plus WEIGHT_ZERO_POINT. Inputs are signed, and the two in a half word add up
#   to at most 128 in magnitude, so vpmaddubsw does not saturate.
# - A 16-bit sum starts at the group's *correction*, -WEIGHT_ZERO_POINT * sum(inputs), and wraps around.
# - Before rounding, a group's L2 norm is at most MAX_INPUT_NORM or MAX_WEIGHT_NORM. Rounding adds at most 2 to each,
#   so by the Cauchy-Schwarz inequality the final sum fits in 16 bits: 172 * 190 < 2^15.
USES_INT16_SUMS = "avx2" in FEATURES and not FEATURES & {"avx512f", "avxvnni"}
GROUP_WORDS = 8
WEIGHT_ZERO_POINT = 128
MAX_INPUT_NORM = 170
MAX_WEIGHT_NORM = 188
# The row stride of packed int8 inputs, in words. With 16-bit sums, a row's corrections follow its BLOCK_WORDS words.
INT8_ROW_STRIDE = BLOCK_WORDS + BLOCK_WORDS // GROUP_WORDS if USES_INT16_SUMS else BLOCK_WORDS

_YMM_BYTES, _YMM_SHORTS = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)
_YMM_WORDS, _SHORTS = ir.VectorType(WORD, 8), ir.VectorType(ir.IntType(16), 2 * LANES)


def _call_on_halves(builder: Any, name: str, operand_type: Any, result_type: Any, *operands: Any) -> Any:
    """Apply a 256-bit intrinsic to each half of the 512-bit `operands`, and return the joined result as WORDS."""
    results = []
    for lanes in (range(LANES // 2), range(LANES // 2, LANES)):
        halves = [builder.bitcast(emit_shuffle(builder, words, words, lanes), operand_type) for words in operands]
        results.append(builder.bitcast(emit_call(builder, name, result_type, *halves), _YMM_WORDS))
    return emit_shuffle(builder, results[0], results[1], range(LANES))


def _emit_float32_dot(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    product = builder.fmul(builder.bitcast(left, FLOATS), builder.bitcast(right, FLOATS), flags=["contract"])
    return builder.fadd(sums, product, flags=["contract"])


def _emit_int8_dot(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane of `sums` the dot product of the four bytes in that lane of `unsigned` and `signed`."""
    if "avx512vnni" in FEATURES:
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, sums, unsigned, signed)
    if "avxvnni" in FEATURES:
        return _call_on_halves(builder, "llvm.x86.avx512.vpdpbusd.256", _YMM_WORDS, _YMM_WORDS, sums, unsigned, signed)
    # Widen to 16 bits first, because vpmaddubsw saturates.
    wide_type = ir.VectorType(WORD, 2 * LANES)
    byte_shift = _SHORTS([8] * (2 * LANES))
    unsigned, signed = builder.bitcast(unsigned, _SHORTS), builder.bitcast(signed, _SHORTS)
    for left, right in ((builder.shl(unsigned, byte_shift), builder.shl(signed, byte_shift)), (unsigned, signed)):
        products = builder.mul(
            builder.sext(builder.lshr(left, byte_shift), wide_type),
            builder.sext(builder.ashr(right, byte_shift), wide_type),
        )
        even, odd = (emit_shuffle(builder, products, products, range(start, 2 * LANES, 2)) for start in (0, 1))
        sums = builder.add(sums, builder.add(even, odd))
    return sums


def _emit_int8_dot_to_int16(builder: Any, sums: Any, signed: Any, unsigned: Any) -> Any:
    products = _call_on_halves(builder, "llvm.x86.avx2.pmadd.ub.sw", _YMM_BYTES, _YMM_SHORTS, unsigned, signed)
    return builder.bitcast(builder.add(builder.bitcast(sums, _SHORTS), builder.bitcast(products, _SHORTS)), WORDS)


def _widen_int16_sums(builder: Any, sums: Any) -> Any:
    """Add the two 16-bit halves of each word in 32 bits."""
    ones = WORDS([0x00010001] * LANES)
    return _call_on_halves(builder, "llvm.x86.avx2.pmadd.wd", _YMM_SHORTS, _YMM_WORDS, sums, ones)


@intrinsic
def store_corrections(_: Any, row: Any, word_index: Any) -> Any:
    """Store the corrections of the two groups in the GROUP_WORDS words of int8 inputs that start at `word_index`."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words = builder.bitcast(args[0], WORD.as_pointer())
        inputs = builder.load(builder.bitcast(builder.gep(words, [args[1]]), _YMM_BYTES.as_pointer()), align=1)
        zero_points = _YMM_BYTES([WEIGHT_ZERO_POINT] * _YMM_BYTES.count)
        sums = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", _YMM_SHORTS, zero_points, inputs)
        for half in (8, 4, 2):
            sums = builder.add(*(emit_shuffle(builder, sums, sums, range(start, start + half)) for start in (0, half)))
        index = builder.add(builder.udiv(args[1], args[1].type(GROUP_WORDS)), args[1].type(BLOCK_WORDS))
        builder.store(builder.bitcast(builder.neg(sums), WORD), builder.gep(words, [index]), align=1)

    return types.void(row, types.intp), generate_ir


@intrinsic
def load_weights(_: Any, panel: Any, index: Any) -> Any:
    """Return the int8 weights that multiply input `index`, from a `panel` that is packed for 16-bit sums."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, byte = builder.udiv(args[1], args[1].type(4)), builder.urem(builder.trunc(args[1], WORD), WORD(4))
        words = builder.load(builder.gep(builder.bitcast(args[0], WORDS.as_pointer()), [word]), align=4)
        shifted = builder.lshr(words, emit_broadcast(builder, builder.mul(byte, WORD(8))))
        unsigned = builder.and_(shifted, WORDS([0xFF] * LANES))
        return builder.sitofp(builder.sub(unsigned, WORDS([WEIGHT_ZERO_POINT] * LANES)), FLOATS)

    return VECTOR_TYPE(panel, types.intp), generate_ir


_DOT_EMITTERS = {types.float32: _emit_float32_dot, types.uint16: emit_bfloat16_dot, types.int8: _emit_int8_dot}


@intrinsic
def accumulate_tile(
    _: Any,
    sums: Any,
    is_first_block: Any,
    inputs: Any,
    panel: Any,
    word_count: Any,
    prefetch_address: Any,
    prefetch_stride: Any,
) -> Any:
    """sums[TILE_ROWS, TILE_COLUMNS] += inputs[TILE_ROWS, :word_count] @ panel[:word_count, TILE_COLUMNS].

    The row stride of `inputs` is BLOCK_WORDS words, or INT8_ROW_STRIDE for int8. With 16-bit sums, `word_count` must be
    a multiple of GROUP_WORDS. `sums` is float32, and is overwritten if `is_first_block`. Iteration i also prefetches
    word `i * prefetch_stride` of `prefetch_address`.
    """
    is_int8 = panel.dtype == types.int8
    accumulator_type = WORDS if is_int8 else FLOATS
    row_stride = INT8_ROW_STRIDE if is_int8 else BLOCK_WORDS

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums_arg, is_first_arg, inputs_arg, panel_arg, word_count_arg, prefetch_arg, prefetch_stride_arg = args

        def get_address(pointer: Any, element_type: Any, index: Any, stride: int, offset: int = 0) -> Any:
            flat_index = builder.add(builder.mul(index, index.type(stride)), index.type(offset))
            return builder.gep(builder.bitcast(pointer, element_type.as_pointer()), [flat_index])

        def broadcast_input(row: int, index: Any, offset: int = 0) -> Any:
            return emit_broadcast(
                builder, builder.load(get_address(inputs_arg, WORD, index, 1, row * row_stride + offset), align=1)
            )

        def accumulate_word(accumulators: list[Any], index: Any, multiply_add: Any) -> None:
            columns = [
                builder.load(get_address(panel_arg, WORDS, index, _TILE_VECTORS, vector), align=4)
                for vector in range(_TILE_VECTORS)
            ]
            emit_prefetch(builder, get_address(prefetch_arg, WORD, builder.mul(index, prefetch_stride_arg), 1))
            for row in range(TILE_ROWS):
                word = broadcast_input(row, index)
                for register, column in zip(accumulators[row * _TILE_VECTORS :], columns, strict=False):
                    builder.store(multiply_add(builder, builder.load(register), word, column), register)

        registers = [
            cgutils.alloca_once_value(builder, accumulator_type(None)) for _ in range(TILE_ROWS * _TILE_VECTORS)
        ]
        if is_int8 and USES_INT16_SUMS:
            group_words = cgutils.intp_t(GROUP_WORDS)
            with cgutils.for_range(builder, builder.udiv(word_count_arg, group_words)) as group:
                int16_sums = [
                    cgutils.alloca_once_value(builder, broadcast_input(row, group.index, BLOCK_WORDS))
                    for row in range(TILE_ROWS)
                ]
                with cgutils.for_range(builder, group_words) as loop:
                    index = builder.add(builder.mul(group.index, group_words), loop.index)
                    accumulate_word(int16_sums, index, _emit_int8_dot_to_int16)
                for register, int16_sum in zip(registers, int16_sums, strict=True):
                    widened = _widen_int16_sums(builder, builder.load(int16_sum))
                    builder.store(builder.add(builder.load(register), widened), register)
        else:
            with cgutils.for_range(builder, word_count_arg) as loop:
                accumulate_word(registers, loop.index, _DOT_EMITTERS[panel.dtype])
        results = [builder.load(register) for register in registers]
        if is_int8:
            results = [builder.sitofp(result, FLOATS) for result in results]
        addresses = [get_address(sums_arg, FLOATS, cgutils.intp_t(index), 1) for index in range(len(results))]
        with builder.if_else(is_first_arg) as (overwrite, accumulate):
            with overwrite:
                for result, address in zip(results, addresses, strict=True):
                    builder.store(result, address, align=4)
            with accumulate:
                for result, address in zip(results, addresses, strict=True):
                    builder.store(builder.fadd(result, builder.load(address, align=4)), address, align=4)

    return types.void(sums, types.boolean, inputs, panel, types.intp, prefetch_address, types.intp), generate_ir


@intrinsic
def transpose_words(_: Any, out: Any, row_stride: Any, block: Any) -> Any:
    """Write the transpose of `block`, a contiguous [LANES, LANES] matrix of words, to `out`.

    `row_stride` is in elements of `out`.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source = builder.bitcast(args[2], WORDS.as_pointer())
        rows = [builder.load(builder.gep(source, [WORD(row)]), align=1) for row in range(LANES)]
        half = LANES // 2
        interleavings = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(half.bit_length()):  # each round rotates an element's row and column index by one bit
            rows = [
                emit_shuffle(builder, rows[row], rows[row + half], indices)
                for row in range(half)
                for indices in interleavings
            ]
        for row_index, row in enumerate(rows):
            address = builder.gep(args[0], [builder.mul(args[1], args[1].type(row_index))])
            builder.store(row, builder.bitcast(address, WORDS.as_pointer()), align=1)

    return types.void(out, types.intp, block), generate_ir
