"""A SIMD vector of 16 float32 lanes for Numba, which LLVM maps onto the target's registers.

Numba has no half-precision arrays, so uint16 represents bfloat16 here, and int16 represents float16. The intrinsics
take pointers instead of arrays, which avoids reference counting. An `emit_*` function generates IR through `builder`.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_TARGET_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(name[1:] for name in _TARGET_FEATURES.split(",") if name.startswith("+"))
HAS_BF16 = "avx512bf16" in FEATURES
HAS_FP16_CONVERSION = "f16c" in FEATURES or platform.machine() in ("aarch64", "arm64")

Pointer = Any
Vector = Any

_FLOAT, WORD = ir.FloatType(), ir.IntType(32)
FLOATS, WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(WORD, LANES)
_SHORTS, _HALVES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.HalfType(), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS, _BFLOAT_PAIRS = ir.VectorType(_BFloat(), LANES), ir.VectorType(_BFloat(), 2 * LANES)


class _VectorType(types.Type):
    pass


VECTOR_TYPE = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _make_word_constant(value: int) -> Any:
    return WORDS([value] * LANES)


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(undefined, scalar, WORD(0)), undefined, _make_word_constant(0))


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_shuffle(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    """Select the lanes `indices` from the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(indices))(list(indices)))


def emit_prefetch(builder: Any, address: Any) -> None:
    """Prefetch the cache line at `address` into the L2 cache. An invalid address does not fault."""
    pointer = builder.bitcast(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, WORD(0), WORD(2), WORD(1))


def emit_bfloat16_dot(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add to each lane of `sums` the dot product of the bfloat16 pairs in that lane of `left` and `right`."""
    pairs = (builder.bitcast(words, _BFLOAT_PAIRS) for words in (left, right))
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def _emit_as_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == VECTOR_TYPE:
        return value
    return emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))


def _emit_widen(builder: Any, stored: Any, dtype: Any) -> Any:
    """Convert the vector `stored` from `dtype` to float32."""
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), _make_word_constant(16)), FLOATS)
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
    return stored


def _emit_narrow(builder: Any, floats: Any, dtype: Any) -> Any:
    """Convert the float32 vector `floats` to `dtype`."""
    if dtype == types.uint16 and HAS_BF16:
        return builder.bitcast(emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _BFLOATS, floats), _SHORTS)
    if dtype == types.uint16:  # round to nearest, ties to even
        bits = builder.bitcast(floats, WORDS)
        is_odd = builder.and_(builder.lshr(bits, _make_word_constant(16)), _make_word_constant(1))
        return builder.trunc(
            builder.lshr(builder.add(builder.add(bits, _make_word_constant(0x7FFF)), is_odd), _make_word_constant(16)),
            _SHORTS,
        )
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(floats, _HALVES), _SHORTS)
    if dtype == types.int8:  # the low byte of the nearest integer, which adding 1.5 * 2^23 leaves in the low bits
        return builder.trunc(builder.bitcast(builder.fadd(floats, FLOATS([12582912.0] * LANES)), WORDS), _BYTES)
    return floats


def _emit_vector_address(context: Any, builder: Any, base: Any, offset: Any, dtype: Any) -> Any:
    vector_type = ir.VectorType(context.get_data_type(dtype), LANES)
    return builder.bitcast(builder.gep(base, [offset]), vector_type.as_pointer())


@intrinsic
def get_row(_: Any, array: Any, index: Any) -> Any:
    """Return a pointer to `array[index]`, along the first axis of a contiguous array.

    The pointer holds no reference, and Numba frees an array after its last use, so call this inside the loop that
    dereferences the pointer.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array_struct = context.make_array(array)(context, builder, args[0])
        offset = args[1]
        for size in cgutils.unpack_tuple(builder, array_struct.shape)[1:]:
            offset = builder.mul(offset, size)
        return builder.gep(array_struct.data, [offset])

    return (types.CPointer(array.dtype)(array, types.intp), generate_ir) if array.layout == "C" else None


@intrinsic
def offset_pointer(_: Any, base: Any, offset: Any) -> Any:
    """Return `base + offset`, with `offset` in elements."""
    return base(base, types.intp), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(_: Any, base: Any, offset: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_vector_address(context, builder, args[0], args[1], base.dtype)
        return _emit_widen(builder, builder.load(address, align=1), base.dtype)

    return VECTOR_TYPE(base, types.intp), generate_ir


@intrinsic
def store(_: Any, base: Any, offset: Any, value: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_vector_address(context, builder, args[0], args[1], base.dtype)
        builder.store(_emit_narrow(builder, args[2], base.dtype), address, align=1)

    return types.void(base, types.intp, VECTOR_TYPE), generate_ir


@intrinsic
def load_scalar(_: Any, base: Any, offset: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = emit_broadcast(builder, builder.load(builder.gep(args[0], [args[1]])))
        return builder.extract_element(_emit_widen(builder, stored, base.dtype), WORD(0))

    return types.float32(base, types.intp), generate_ir


@intrinsic
def store_scalar(_: Any, base: Any, offset: Any, value: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = _emit_narrow(builder, emit_broadcast(builder, args[2]), base.dtype)
        builder.store(builder.extract_element(stored, WORD(0)), builder.gep(args[0], [args[1]]))

    return types.void(base, types.intp, types.float32), generate_ir


@intrinsic
def load_partial(_: Any, base: Any, offset: Any, count: Any) -> Any:
    """Like `load`, but read at most `count` elements. The remaining lanes are zero."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_vector_address(context, builder, args[0], args[1], base.dtype)
        stored = cgutils.alloca_once(builder, address.type.pointee)
        with builder.if_else(builder.icmp_signed(">=", args[2], args[2].type(LANES)), likely=True) as (full, partial):
            with full:
                builder.store(builder.load(address, align=1), stored)
            with partial:
                builder.store(address.type.pointee(None), stored)
                with cgutils.for_range(builder, args[2]) as lane:
                    element = builder.load(builder.gep(args[0], [builder.add(args[1], lane.index)]))
                    builder.store(builder.insert_element(builder.load(stored), element, lane.index), stored)
        return _emit_widen(builder, builder.load(stored), base.dtype)

    return VECTOR_TYPE(base, types.intp, types.intp), generate_ir


@intrinsic
def store_partial(_: Any, base: Any, offset: Any, value: Any, count: Any) -> Any:
    """Like `store`, but write at most `count` elements."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = _emit_narrow(builder, args[2], base.dtype)
        with builder.if_else(builder.icmp_signed(">=", args[3], args[3].type(LANES)), likely=True) as (full, partial):
            with full:
                builder.store(stored, _emit_vector_address(context, builder, args[0], args[1], base.dtype), align=1)
            with partial, cgutils.for_range(builder, args[3]) as lane:
                address = builder.gep(args[0], [builder.add(args[1], lane.index)])
                builder.store(builder.extract_element(stored, lane.index), address)

    return types.void(base, types.intp, VECTOR_TYPE, types.intp), generate_ir


@intrinsic
def store_interleaved(_: Any, base: Any, offset: Any, first: Any, second: Any) -> Any:
    """Store `first` and `second` as bfloat16, in the order first[0], second[0], first[1], and so on."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        low, high = (builder.zext(_emit_narrow(builder, value, types.uint16), WORDS) for value in args[2:])
        address = builder.bitcast(builder.gep(args[0], [args[1]]), WORDS.as_pointer())
        builder.store(builder.or_(low, builder.shl(high, _make_word_constant(16))), address, align=1)

    return types.void(base, types.intp, VECTOR_TYPE, VECTOR_TYPE), generate_ir


@intrinsic
def allocate_on_stack(_: Any, vector_count: Any, like: Any) -> Any:
    """Allocate `vector_count` (a literal) vectors on the stack, and return a pointer with the type of `like`."""
    if not isinstance(vector_count, types.IntegerLiteral):
        return None

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            buffer = builder.alloca(ir.ArrayType(FLOATS, vector_count.literal_value))
        return builder.bitcast(buffer, args[1].type)

    return like(vector_count, like), generate_ir


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return VECTOR_TYPE(types.float32), lambda context, builder, signature, args: emit_broadcast(builder, args[0])


@intrinsic
def accumulate_dot(_: Any, sums: Any, left: Any, right: Any, offset: Any) -> Any:
    """Add the dot product of 2 * LANES elements of `left` and `right`, from `offset`, across the lanes of `sums`."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def load_vector(base: Any, vector_type: Any, lane_offset: int = 0) -> Any:
            address = builder.gep(base, [builder.add(args[3], args[3].type(lane_offset))])
            return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)

        if HAS_BF16 and left.dtype == right.dtype == types.uint16:
            return emit_bfloat16_dot(builder, args[0], load_vector(args[1], WORDS), load_vector(args[2], WORDS))
        result = args[0]
        for lane_offset in (0, LANES):
            operands = zip(args[1:3], (left.dtype, right.dtype), strict=True)
            factors = (
                _emit_widen(
                    builder, load_vector(base, ir.VectorType(context.get_data_type(dtype), LANES), lane_offset), dtype
                )
                for base, dtype in operands
            )
            result = builder.fadd(result, builder.fmul(*factors, flags=["contract"]), flags=["contract"])
        return result

    return VECTOR_TYPE(VECTOR_TYPE, left, right, types.intp), generate_ir


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return types.void(address), lambda context, builder, signature, args: emit_prefetch(builder, args[0])


@intrinsic
def mask_tail(_: Any, value: Any, count: Any, fill_value: Any) -> Any:
    """Return `value` with the lanes from index `count` onward set to `fill_value`."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_kept = builder.icmp_signed(
            "<", WORDS(list(range(LANES))), emit_broadcast(builder, builder.trunc(args[1], WORD))
        )
        return builder.select(is_kept, args[0], emit_broadcast(builder, args[2]))

    return VECTOR_TYPE(VECTOR_TYPE, types.intp, types.float32), generate_ir


@intrinsic
def swap_lanes(_: Any, value: Any, distance: Any) -> Any:
    """Return the vector whose lane i is lane `i ^ distance` of `value`. `distance` must be a literal."""
    if not isinstance(distance, types.IntegerLiteral):
        return None

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_shuffle(builder, args[0], args[0], [lane ^ distance.literal_value for lane in range(LANES)])

    return VECTOR_TYPE(VECTOR_TYPE, distance), generate_ir


@intrinsic
def store_reduced_sums(_: Any, base: Any, offset: Any, vectors: Any, factor: Any) -> Any:
    """Store `factor` times the sum of each of four `vectors`, as float32. A joint reduction needs fewer shuffles."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def add_adjacent_groups(first: Any, second: Any, group_size: int, lane_count: int) -> Any:
            """Add each pair of adjacent groups of `group_size` lanes."""
            even_lanes = [lane // group_size * 2 * group_size + lane % group_size for lane in range(lane_count)]
            shuffles = [[lane + shift for lane in even_lanes] for shift in (0, group_size)]
            return builder.fadd(*(emit_shuffle(builder, first, second, indices) for indices in shuffles))

        a, b, c, d = cgutils.unpack_tuple(builder, args[2])
        sums = add_adjacent_groups(add_adjacent_groups(a, b, 8, 16), add_adjacent_groups(c, d, 8, 16), 4, 16)
        for group_size in (2, 1):
            sums = add_adjacent_groups(sums, sums, group_size, 4 * group_size)
        factors = emit_broadcast(builder, args[3])
        sums = builder.fmul(sums, emit_shuffle(builder, factors, factors, range(4)))
        builder.store(sums, builder.bitcast(builder.gep(args[0], [args[1]]), sums.type.as_pointer()), align=4)

    return types.void(base, types.intp, vectors, types.float32), generate_ir


def _define_elementwise(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic that applies `combine` to two vectors, or to a vector and a scalar."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = _emit_as_vector(context, builder, args[0], left)
            second = _emit_as_vector(context, builder, args[1], right)
            return combine(builder, first, second)

        return VECTOR_TYPE(left, right), generate_ir

    return apply


def _define_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic that reduces a vector to a scalar, by repeatedly applying `combine` to its halves."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, half = args[0], LANES // 2
        while half:
            value = combine(
                builder, *(emit_shuffle(builder, value, value, range(start, start + half)) for start in (0, half))
            )
            half //= 2
        return builder.extract_element(value, WORD(0))

    return intrinsic(lambda _, value: (types.float32(VECTOR_TYPE), generate_ir))


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)  # propagates a NaN in `left`


def _define_operator(instruction: str, *operators: Any) -> None:
    # "contract" permits fused multiply-add, and no other fast-math transformation.
    apply = _define_elementwise(
        lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])
    )
    for symbol in operators:
        overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if VECTOR_TYPE in (a, b) else None)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul)
_define_operator("fdiv", operator.truediv)
maximum = _define_elementwise(_emit_maximum)
reduce_sum = _define_reduction(lambda builder, left, right: builder.fadd(left, right))
reduce_max = _define_reduction(_emit_maximum)


@intrinsic
def exp(_: Any, argument: Any) -> Any:
    """Return e^argument for `argument` <= 0, to float32 precision. It is clamped at -60 to avoid subnormals."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def make_constant(value: float) -> Any:
            return FLOATS([value] * LANES)

        def multiply_add(left: Any, right: Any, addend: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])

        # e^x = 2^n e^r with n = round(x / ln 2). Adding 1.5 * 2^23 rounds, and leaves n in the low bits.
        x = _emit_maximum(builder, args[0], make_constant(-60.0))
        shifted = multiply_add(x, make_constant(1.4426950408889634), make_constant(12582912.0))
        n = builder.fsub(shifted, make_constant(12582912.0))
        r = multiply_add(n, make_constant(-3.1946184945309416e-5), multiply_add(n, make_constant(-0.693115234375), x))
        series = make_constant(1 / 5040)
        for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
            series = multiply_add(series, r, make_constant(coefficient))
        exponent = builder.shl(
            builder.add(builder.bitcast(shifted, WORDS), _make_word_constant(127)), _make_word_constant(23)
        )
        return builder.fmul(series, builder.bitcast(exponent, FLOATS))

    return VECTOR_TYPE(VECTOR_TYPE), generate_ir


@intrinsic
def compute_dropout_mask(_: Any, seed: Any, start_index: Any, probability: Any) -> Any:
    """Return 0 or 1 / (1 - probability) for each of the LANES elements from `start_index`.

    The random value is a hash of `seed` and the element's index, so the backward pass recomputes the mask instead of
    storing it.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        seeds, start_indices = (emit_broadcast(builder, builder.trunc(value, WORD)) for value in args[:2])
        bits = builder.xor(
            builder.mul(builder.add(start_indices, WORDS(list(range(LANES)))), _make_word_constant(0x61C88647)), seeds
        )
        for multiplier in (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39):
            bits = builder.mul(
                builder.xor(bits, builder.lshr(bits, _make_word_constant(15))), _make_word_constant(multiplier)
            )
        random_values = builder.sitofp(builder.lshr(bits, _make_word_constant(8)), FLOATS)  # uniform below 2^24
        is_kept = builder.fcmp_ordered(
            ">=", random_values, emit_broadcast(builder, builder.fmul(args[2], _FLOAT(2.0**24)))
        )
        factor = builder.fdiv(_FLOAT(1.0), builder.fsub(_FLOAT(1.0), args[2]))
        return builder.select(is_kept, emit_broadcast(builder, factor), FLOATS(None))

    return VECTOR_TYPE(types.int64, types.int64, types.float32), generate_ir
