"""The FFI handler, which runs a kernel's tasks on XLA's thread pool.

A kernel is a C function `(call_frame, phase, task_index, thread_index)`. Phase 0 runs once and returns
the task counts of phases 1 and 2, whose tasks run in parallel. Waking a thread takes longer than a small
matmul, so a worker polls for the next phase for a while before it returns to the pool.
"""

import ctypes
import functools
import os
import sys
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types

from jaxgen.kernels.cpu import abi
from jaxgen.kernels.cpu.compiler import INT32, INT64, compile_c_function, define_intrinsic, emit_call, jit
from jaxgen.kernels.cpu.memory import (
    allocate_struct,
    atomic_add,
    atomic_exchange,
    atomic_load,
    call_address,
    get_address,
    view_struct,
)

THREAD_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
_MAX_KERNEL_COUNT = 256
_MAX_IDLE_POLLS = 400  # Each takes about half a microsecond.
_CACHE_LINE_WORDS = 8

# Process-wide, since a worker outlives the call that scheduled it. Each counter has its own cache line.
_COUNTERS = ("is_locked", "unclaimed_count", "finished_count")
_STATE = np.dtype(
    [(name, np.int64, _CACHE_LINE_WORDS) for name in _COUNTERS]
    + [(name, np.int64) for name in ("kernel", "call_frame", "phase", "task_count", "worker", "max_threads")]
    + [("kernels", np.int64, _MAX_KERNEL_COUNT), ("is_polling", np.int64, 4096)]
)
_IS_LOCKED, _UNCLAIMED, _FINISHED, _IS_POLLING = (
    _STATE.fields[name][1]  # type: ignore[index]
    for name in (*_COUNTERS, "is_polling")
)
_WORD = np.dtype([("value", np.int64)])
_KERNEL_ID = np.dtype([("value", np.int32)])
_SCHEDULE_ARGS_SIZE, _NUM_THREADS_ARGS_SIZE = abi.SCHEDULE_ARGS.itemsize, abi.NUM_THREADS_ARGS.itemsize
_STATE_SYMBOL = "jaxgen_thread_pool_state"


@define_intrinsic(types.int64)
def _get_state_address(builder: Any, _: Any) -> ir.Value:
    """A symbol, because an address in the code would prevent caching it on disk."""
    symbol = builder.module.globals.get(_STATE_SYMBOL)
    return builder.ptrtoint(symbol or ir.GlobalVariable(builder.module, INT64, _STATE_SYMBOL), INT64)


@define_intrinsic(types.void)
def _yield_thread(builder: Any, _: Any) -> None:
    emit_call(builder, "jaxgen_yield_thread", INT32)


@jit
def pack_task_counts(first_count: int, second_count: int) -> int:
    """Returns the result of a kernel's phase 0."""
    return first_count << 32 | second_count


@jit
def _run_unclaimed_tasks(thread: int) -> bool:
    """A phase cannot end before a claimed task does, so its fields are stable after a claim."""
    address, has_run = _get_state_address(), False
    state = view_struct(address, _STATE)
    while atomic_load(address + _UNCLAIMED) > 0:
        remaining = atomic_add(address + _UNCLAIMED, -1)
        if remaining > 0:
            call_address(state.kernel, (state.call_frame, state.phase, state.task_count - remaining, thread))
            atomic_add(address + _FINISHED, 1)
            has_run = True
    return has_run


def _run_worker(thread: int) -> None:
    idle_polls = 0
    while idle_polls < _MAX_IDLE_POLLS:
        idle_polls = 0 if _run_unclaimed_tasks(thread) else idle_polls + 1
        _yield_thread()
    atomic_exchange(_get_state_address() + _IS_POLLING + 8 * thread, 0)


@jit
def _schedule_workers(frame: Any, task_count: int) -> None:
    address = _get_state_address()
    state, api = view_struct(address, _STATE), view_struct(frame.api, abi.API)
    pool_size, query = allocate_struct(_WORD), allocate_struct(abi.NUM_THREADS_ARGS)
    query.struct_size, query.ctx, query.num_threads = (
        _NUM_THREADS_ARGS_SIZE,
        frame.ctx,
        get_address(pool_size),
    )
    call_address(api.XLA_FFI_ThreadPool_NumThreads, (get_address(query),))

    request = allocate_struct(abi.SCHEDULE_ARGS)
    request.struct_size, request.ctx, request.task = _SCHEDULE_ARGS_SIZE, frame.ctx, state.worker
    for thread in range(1, min(pool_size.value, state.max_threads, task_count)):
        if not atomic_exchange(address + _IS_POLLING + 8 * thread, 1):
            request.data = thread
            call_address(api.XLA_FFI_ThreadPool_Schedule, (get_address(request),))


def _handle_call(call_frame: int) -> int:
    """Returns a null `XLA_FFI_Error*`."""
    frame = view_struct(call_frame, abi.CALL_FRAME)
    if frame.extension_start:
        extension = view_struct(frame.extension_start, abi.METADATA_EXTENSION)
        if extension.extension_base.type == abi.METADATA_EXTENSION_TYPE:
            metadata = view_struct(extension.metadata, abi.METADATA)
            metadata.api_version.major_version, metadata.api_version.minor_version = abi.API_VERSION
            metadata.traits = 0
            return 0

    address = _get_state_address()
    state = view_struct(address, _STATE)
    first_operand = view_struct(view_struct(frame.args.args, _WORD).value, abi.BUFFER)
    kernel = state.kernels[view_struct(first_operand.data, _KERNEL_ID).value]
    task_counts = call_address(kernel, (call_frame, 0, 0, 0))
    for phase in range(1, 3):
        task_count = task_counts >> 32 if phase == 1 else task_counts & 0xFFFFFFFF
        # The workers serve one call at a time. A concurrent call, as from another device, runs serially.
        if task_count < 2 or atomic_exchange(address + _IS_LOCKED, 1):
            for task in range(task_count):
                call_address(kernel, (call_frame, phase, task, 0))
            continue
        state.kernel, state.call_frame, state.phase, state.task_count = kernel, call_frame, phase, task_count
        atomic_exchange(address + _FINISHED, 0)
        atomic_exchange(address + _UNCLAIMED, task_count)
        _schedule_workers(frame, task_count)
        _run_unclaimed_tasks(0)
        while atomic_load(address + _FINISHED) < task_count:
            _yield_thread()
        atomic_exchange(address + _IS_LOCKED, 0)
    return 0


class ThreadPool:
    """Owns the handler and its table of kernels."""

    def __init__(self) -> None:
        self._state = np.zeros(1, _STATE)
        # A worker may still poll while the interpreter shuts down, so this object is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if sys.platform == "win32":
            yield_thread = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_thread = ctypes.CDLL(None).sched_yield
        llvmlite.binding.add_symbol("jaxgen_yield_thread", ctypes.cast(yield_thread, ctypes.c_void_p).value)
        llvmlite.binding.add_symbol(_STATE_SYMBOL, self._state.ctypes.data)
        self.handler = compile_c_function(_handle_call, types.int64(types.int64))
        self._worker = compile_c_function(_run_worker, types.void(types.int64))
        self._state["worker"], self._state["max_threads"] = self._worker.address, THREAD_COUNT
        self._kernels: list[Any] = []

    def add_kernel(self, kernel: Any) -> int:
        """Returns the id that a call must pass as its first operand."""
        self._state["kernels"][0, len(self._kernels)] = kernel.address
        self._kernels.append(kernel)
        return len(self._kernels) - 1


get_thread_pool = functools.cache(ThreadPool)
