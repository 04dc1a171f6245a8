"""Pointers, C structs and atomics for jitted code."""

import mmap
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from jaxgen.kernels.cpu.compiler import INT32, INT64, define_intrinsic, emit_call

_BYTE_POINTER = ir.IntType(8).as_pointer()


@type_callable(operator.add)
def _type_pointer_addition(_: Any) -> Any:
    def infer_result(pointer: Any, offset: Any) -> Any:
        return pointer if isinstance(pointer, types.CPointer) and isinstance(offset, types.Integer) else None

    return infer_result


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _add_to_pointer(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    return builder.gep(arguments[0], [context.cast(builder, arguments[1], signature.args[1], types.int64)])


@define_intrinsic(lambda array, _: types.CPointer(array.dtype))
def get_pointer(builder: Any, argument_types: Any, array: Any, index: Any) -> ir.Value:
    """Returns a pointer to `array[index]`, for an integer or a tuple. It checks no bound."""
    context, (array_type, index_type) = builder.numba_context, argument_types
    is_tuple = isinstance(index_type, types.BaseTuple)
    pairs = (
        zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
        if is_tuple
        else [(index, index_type)]
    )
    indices = [context.cast(builder, value, value_type, types.int64) for value, value_type in pairs]
    indices += [INT64(0)] * (array_type.ndim - len(indices))
    view = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, view, indices)


@define_intrinsic(types.CPointer(types.float32))
def view_as_words(builder: Any, _: Any, pointer: Any) -> ir.Value:
    """Reinterprets a pointer as one to 32-bit words."""
    return builder.bitcast(pointer, ir.FloatType().as_pointer())


@define_intrinsic(lambda _, other: other)
def view_like(builder: Any, _: Any, pointer: Any, other: Any) -> ir.Value:
    """Reinterprets `pointer` as one of the type of `other`."""
    return builder.bitcast(pointer, other.type)


@define_intrinsic(types.void)
def advise_huge_pages(builder: Any, _: Any, address: Any, byte_count: Any) -> None:
    """On Linux, asks for transparent huge pages in a range that starts at a page boundary."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        emit_call(builder, "madvise", INT32, address, byte_count, INT32(mmap.MADV_HUGEPAGE))


@define_intrinsic(types.int64)
def get_address(builder: Any, _: Any, pointer_or_struct: Any) -> ir.Value:
    return builder.ptrtoint(pointer_or_struct, INT64)


@define_intrinsic(types.void)
def copy_bytes(builder: Any, _: Any, target: Any, source: Any, byte_count: Any) -> None:
    cgutils.raw_memcpy(builder, target, source, byte_count, 1)


@define_intrinsic(lambda _, dtype: dtype.dtype)
def view_struct(builder: Any, argument_types: Any, address: Any, dtype: Any) -> ir.Value:
    return builder.inttoptr(address, builder.numba_context.get_value_type(argument_types[1].dtype))


@define_intrinsic(lambda dtype: dtype.dtype)
def allocate_struct(builder: Any, argument_types: Any, dtype: Any) -> ir.Value:
    """Returns a zeroed struct on the caller's stack."""
    struct = argument_types[0].dtype
    words = cgutils.alloca_once(builder, ir.ArrayType(INT64, -(-struct.size // 8)), zfill=True)
    return builder.bitcast(words, builder.numba_context.get_value_type(struct))


@define_intrinsic(types.int64)
def atomic_add(builder: Any, _: Any, address: Any, value: Any) -> ir.Value:
    """Returns the previous value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, INT64.as_pointer()), value, "seq_cst")


@define_intrinsic(types.int64)
def atomic_exchange(builder: Any, _: Any, address: Any, value: Any) -> ir.Value:
    return builder.atomic_rmw("xchg", builder.inttoptr(address, INT64.as_pointer()), value, "seq_cst")


@define_intrinsic(types.int64)
def atomic_load(builder: Any, _: Any, address: Any) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(address, INT64.as_pointer()), "acquire", 8)


@define_intrinsic(types.int64)
def call_address(builder: Any, _: Any, address: Any, arguments: Any) -> ir.Value:
    """Calls a C function with a tuple of 64-bit arguments."""
    arguments = cgutils.unpack_tuple(builder, arguments)
    function_type = ir.FunctionType(INT64, [INT64] * len(arguments))
    return builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Loads a cache line into L2. An invalid address is harmless."""
    options = map(ir.IntType(32), (0, 2, 1))  # For reading, with moderate locality, as data.
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, _BYTE_POINTER), *options)


@define_intrinsic(types.void)
def prefetch(builder: Any, _: Any, pointer: Any) -> None:
    emit_prefetch(builder, builder.ptrtoint(pointer, INT64))
