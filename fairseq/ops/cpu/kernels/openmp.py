"""Running a compiled function on the thread pool of torch's OpenMP runtime.

Numba's `prange` would start a second runtime, and the idle threads of each would spin on cores that the other needs.
"""

import ctypes
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fairseq.ops.cpu.kernels.simd import WORD, emit_call

# The GNU, LLVM and Intel runtimes all export this symbol. A lookup in torch's library also searches its dependencies.
_GOMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _GOMP_PARALLEL:
    binding.add_symbol("torch_parallel", ctypes.cast(_GOMP_PARALLEL, ctypes.c_void_p).value)


@intrinsic
def run_parallel(typing_context: Any, function: Any, thread_count: Any, task_count: Any, arguments: Any) -> Any:
    """Call `function(task_index, task_count, *arguments)` for each task. Return whether any call raised an exception.

    Scheduling is dynamic: an idle thread takes the next task, so a contended core does not delay the others.
    """
    call_signature = function.get_call_type(typing_context, (types.intp, types.intp, *arguments), {})
    compiled = function.dispatcher.overloads[call_signature.args]

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.add_linking_libs([compiled.library])
        # The threads share (arguments, task count, next task index, failure flag).
        fields = cgutils.pack_struct(builder, [args[3], args[2], cgutils.intp_t(0), cgutils.false_byte])
        shared_state = cgutils.alloca_once_value(builder, fields)

        worker = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared_state.type]), "run_tasks")
        worker.linkage = "internal"
        worker_builder = ir.IRBuilder(worker.append_basic_block())
        arguments_pointer, count_pointer, next_index_pointer, failed_pointer = (
            cgutils.gep(worker_builder, worker.args[0], 0, field) for field in range(4)
        )
        loop_block = worker.append_basic_block()
        worker_builder.branch(loop_block)
        worker_builder.position_at_end(loop_block)
        task_index = worker_builder.atomic_rmw("add", next_index_pointer, cgutils.intp_t(1), "monotonic")
        with worker_builder.if_then(worker_builder.icmp_signed(">=", task_index, worker_builder.load(count_pointer))):
            worker_builder.ret_void()
        call_arguments = [task_index, worker_builder.load(count_pointer)]
        call_arguments += cgutils.unpack_tuple(worker_builder, worker_builder.load(arguments_pointer), len(arguments))
        status, _ = context.call_internal_no_propagate(worker_builder, compiled.fndesc, call_signature, call_arguments)
        with worker_builder.if_then(status.is_error):
            worker_builder.store(cgutils.true_byte, failed_pointer)
        worker_builder.branch(loop_block)

        with builder.if_else(builder.icmp_signed(">", args[1], cgutils.intp_t(1))) as (parallel, serial):
            with serial:
                builder.call(worker, [shared_state])
            with parallel:
                if _GOMP_PARALLEL:
                    gomp_arguments = worker, shared_state, builder.trunc(args[1], WORD), WORD(0)
                    emit_call(builder, "torch_parallel", ir.VoidType(), *gomp_arguments)
                else:
                    builder.call(worker, [shared_state])
        return builder.trunc(builder.load(cgutils.gep(builder, shared_state, 0, 3)), ir.IntType(1))

    return types.boolean(function, types.intp, types.intp, arguments), generate_ir
