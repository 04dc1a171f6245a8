"""Calls a Numba kernel from JAX, with its operands and results as one named tuple of arrays."""

import functools
import hashlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing import templates
from numba.extending import models, register_model

from jaxgen.kernels.cpu import abi
from jaxgen.kernels.cpu.compiler import INT64, compile_c_function
from jaxgen.kernels.cpu.simd import BFLOAT16, FLOAT8, FLOAT16
from jaxgen.kernels.cpu.thread_pool import get_thread_pool

_ELEMENT_TYPES = {"bfloat16": BFLOAT16, "float16": FLOAT16, "float8_e4m3fn": FLOAT8}
_registration_lock = threading.Lock()


class _CallFrameType(types.Type):
    """A pointer to an `XLA_FFI_CallFrame`. Jitted code sees its buffers as attributes."""

    def __init__(self, array_types: dict[str, types.Array], operand_count: int) -> None:
        self.array_types, self.operand_count = array_types, operand_count
        digest = hashlib.sha256(repr((array_types, operand_count)).encode()).hexdigest()[:16]
        super().__init__(f"CallFrame_{digest}")


register_model(_CallFrameType)(models.OpaqueModel)


@templates.infer_getattr
class _BufferAttribute(templates.AttributeTemplate):
    key = _CallFrameType

    def generic_resolve(self, frame_type: _CallFrameType, name: str) -> types.Array | None:
        return frame_type.array_types.get(name)


@lower_getattr_generic(_CallFrameType)
def _load_buffer(
    context: Any, builder: Any, frame_type: _CallFrameType, frame: ir.Value, name: str
) -> ir.Value:
    def load_word(address: ir.Value, offset: int) -> ir.Value:
        word = builder.load(builder.inttoptr(builder.add(address, INT64(offset)), INT64.as_pointer()))
        word.set_metadata("invariant.load", builder.module.add_metadata([]))  # Lets LLVM hoist it from loops.
        return word

    def get_offset(struct: np.dtype, field: str) -> int:
        return struct.fields[field][1]  # type: ignore[index]

    array_type, index = frame_type.array_types[name], list(frame_type.array_types).index(name)
    if index < frame_type.operand_count:
        field, struct, index = "args", abi.ARGS, index + 1  # The first operand is the kernel's id.
    else:
        field, struct, index = "rets", abi.RETS, index - frame_type.operand_count
    buffer_list = load_word(
        builder.ptrtoint(frame, INT64), get_offset(abi.CALL_FRAME, field) + get_offset(struct, field)
    )
    buffer = load_word(buffer_list, 8 * index)

    dims = load_word(buffer, get_offset(abi.BUFFER, "dims"))
    shape = [load_word(dims, 8 * axis) for axis in range(array_type.ndim)]
    strides = [INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(array_type)(context, builder)
    data = builder.inttoptr(load_word(buffer, get_offset(abi.BUFFER, "data")), array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


def call_kernel[Buffers: tuple](
    kernel: Callable, buffers: Buffers, aliases: Mapping[str, str] | None = None
) -> Buffers:
    """Runs `kernel`, and returns `buffers` with its results.

    `buffers` holds the operands, then a `jax.ShapeDtypeStruct` for each result or scratch buffer.
    `aliases` maps the name of an operand that is updated in place to the name of its result.
    """
    fields = buffers._fields  # type: ignore[attr-defined]
    operand_count = sum(not isinstance(buffer, jax.ShapeDtypeStruct) for buffer in buffers)
    with _registration_lock:
        name, kernel_id = _register_kernel(kernel, describe_call_frame(buffers, operand_count))
    alias_indices = {
        fields.index(operand) + 1: fields.index(result) - operand_count
        for operand, result in (aliases or {}).items()
    }
    call = jax.ffi.ffi_call(
        name, buffers[operand_count:], input_output_aliases=alias_indices, vmap_method="sequential"
    )
    return type(buffers)(*buffers[:operand_count], *call(np.int32(kernel_id), *buffers[:operand_count]))


def describe_call_frame(buffers: Any, operand_count: int) -> _CallFrameType:
    def describe_array(buffer: Any) -> types.Array:
        dtype = jnp.dtype(buffer.dtype)
        return types.Array(_ELEMENT_TYPES.get(dtype.name) or numba.from_dtype(dtype), buffer.ndim, "C")

    return _CallFrameType(
        {name: describe_array(buffer) for name, buffer in buffers._asdict().items()}, operand_count
    )


@functools.cache
def compile_kernel(kernel: Callable, frame_type: _CallFrameType) -> Any:
    return compile_c_function(kernel, types.int64(frame_type, types.int64, types.int64, types.int64))


@functools.cache
def _register_kernel(kernel: Callable, frame_type: _CallFrameType) -> tuple[str, int]:
    return _register_target(kernel), get_thread_pool().add_kernel(compile_kernel(kernel, frame_type))


@functools.cache
def _register_target(kernel: Callable) -> str:
    """All kernels share one handler. Their names tell them apart in HLO and in profiles."""
    name = f"jaxgen_{kernel.__name__.removeprefix('run_')}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(get_thread_pool().handler.ctypes), platform="cpu")
    return name
