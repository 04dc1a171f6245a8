"""Runs the CPU kernels on buffers next to guard pages, so that an access out of bounds is a fault."""

import ctypes
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen.kernels.cpu import abi, ffi
from jaxgen.kernels.cpu.thread_pool import THREAD_COUNT

on_each_side = pytest.mark.parametrize("at_end", [False, True], ids=["before", "after"])


def guard_buffers(monkeypatch, backend_module, at_end):
    """Turns `jax.jit` off, since the replaced call needs concrete operands."""
    monkeypatch.setattr(backend_module, "call_kernel", _create_guarded_caller(at_end))
    monkeypatch.setattr(jax, "jit", lambda function, **_: function)


def _allocate_guarded(buffer, *, at_end):
    """Copies or allocates a buffer next to a page that faults on any access, in memory filled with 0xFF."""
    byte_count = buffer.size * buffer.dtype.itemsize
    inner_size = byte_count + -byte_count % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner_size + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for offset in 0, mmap.PAGESIZE + inner_size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner_size - byte_count) * at_end
    array = memory[start : start + byte_count].view(buffer.dtype).reshape(buffer.shape)
    if not isinstance(buffer, jax.ShapeDtypeStruct):
        array[...] = buffer
    return array


def _create_guarded_caller(at_end):
    """Returns a replacement for `call_kernel`, which builds XLA's call frame around guarded buffers."""

    def call_kernel(kernel, buffers, aliases=None):
        operand_count = sum(not isinstance(buffer, jax.ShapeDtypeStruct) for buffer in buffers)
        guarded = type(buffers)(*(_allocate_guarded(buffer, at_end=at_end) for buffer in buffers))
        guarded = guarded._replace(
            **{result: getattr(guarded, operand) for operand, result in (aliases or {}).items()}
        )
        shapes, structs = (
            [np.array(array.shape, np.int64) for array in guarded],
            np.zeros(len(guarded), abi.BUFFER),
        )
        structs["data"], structs["dims"] = (
            [array.ctypes.data for array in arrays] for arrays in (guarded, shapes)
        )
        pointers = structs.ctypes.data + abi.BUFFER.itemsize * np.arange(
            -1, len(guarded)
        )  # The first is the id.
        frame = np.zeros(1, abi.CALL_FRAME)
        frame["args"]["args"], frame["rets"]["rets"] = (
            pointers.ctypes.data,
            pointers[operand_count + 1 :].ctypes.data,
        )

        compiled = ffi.compile_kernel(kernel, ffi.describe_call_frame(buffers, operand_count))
        run_task = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(compiled.address)
        for phase, task_count in enumerate(divmod(run_task(frame.ctypes.data, 0, 0, 0), 2**32), 1):
            for task in range(task_count):
                run_task(frame.ctypes.data, phase, task, -task % THREAD_COUNT)
        return jax.tree.map(jnp.array, guarded)

    return call_kernel
