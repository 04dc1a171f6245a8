"""How kernels are compiled: Numba's options, the target's features and the disk cache."""

import functools
import hashlib
import inspect
import types as python_types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, compiler, config
from numba.extending import intrinsic, overload

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_BF16_DOT = HAS_AVX512 and "+avx512bf16" in _FEATURES

# Kernels allocate nothing and raise nothing, so they need neither reference counts nor Python wrappers.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True}

INT32, INT64 = ir.IntType(32), ir.IntType(64)


class _CalleeLibrary(codegen.JITCodeLibrary):
    """Only supplies IR to its callers. Numba would optimise and assemble it again at each level of calls."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class _CalleeCompiler(compiler.Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: None, *arguments: Any) -> None:
        library = _CalleeLibrary(target_context.codegen(), "callee")
        super().__init__(typing_context, target_context, library, *arguments)


_CALLEE_OPTIONS = {"no_cfunc_wrapper": True, "pipeline_class": _CalleeCompiler, **_OPTIONS}
jit = numba.njit(**_CALLEE_OPTIONS)


def compile_c_function(function: Callable, signature: Any) -> Any:
    """Compiles `function` with C's calling convention, or loads it from Numba's disk cache."""
    # Numba's cache ignores changes in a callee's file, and two processes that write one index can confuse
    # its entries. A name for each source version and signature avoids both.
    digest = hashlib.sha256(_read_sources() + f"{signature}{_FEATURES}".encode()).hexdigest()[:16]
    renamed = python_types.FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{digest}"
    return numba.cfunc(signature, cache=True, **_OPTIONS)(renamed)


def define_intrinsic(infer_result: Any) -> Callable[[Callable], Any]:
    """Turns `emit(builder, argument_types, *arguments)` into a function that jitted code can call.

    `infer_result` is the result's Numba type, or a function from the argument types to it.
    """

    def decorate(emit: Callable) -> Any:
        def type_call(_: Any, *argument_types: Any, **__: Any) -> tuple[Any, Callable]:
            argument_types = tuple(map(numba.types.unliteral, argument_types))
            is_type = isinstance(infer_result, numba.types.Type)
            result_type = infer_result if is_type else infer_result(*argument_types)

            def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
                builder.numba_context = context
                return emit(builder, signature.args, *arguments)

            return result_type(*argument_types), generate

        # Numba binds arguments by the typing function's signature, whose first parameter is its context.
        type_call.__signature__ = inspect.signature(functools.partial(emit, None))  # type: ignore[attr-defined]
        type_call.__name__, type_call.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(type_call)

    return decorate


def dispatch_on_types(choose: Callable) -> Callable:
    """Makes a call in jitted code compile and run the function that `choose(*argument_types)` returns."""
    overload(choose, jit_options=_CALLEE_OPTIONS, strict=False)(choose)
    return choose


def emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic or an external symbol."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@functools.cache
def _read_sources() -> bytes:
    """Returns the source of the kernels, and of the modules that they take constants from."""
    package = Path(__file__).parents[2]
    paths = (
        path for name in ("kernels/cpu", "kernels", "cache") for path in sorted((package / name).glob("*.py"))
    )
    return b"".join(path.read_bytes() for path in paths)
