"""The CPU kernels' contract with XLA, and their builds for other instruction sets."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxgen.kernels.cpu import abi
from jaxgen.kernels.cpu.compiler import HAS_BF16_DOT
from tests.support import ROOT

STRUCTS = {
    "XLA_FFI_Api_Version": abi.API_VERSION_STRUCT,
    "XLA_FFI_InternalExtension": abi.EXTENSION,
    "XLA_FFI_Metadata_Extension": abi.METADATA_EXTENSION,
    "XLA_FFI_Metadata": abi.METADATA,
    "XLA_FFI_Buffer": abi.BUFFER,
    "XLA_FFI_Args": abi.ARGS,
    "XLA_FFI_Rets": abi.RETS,
    "XLA_FFI_CallFrame": abi.CALL_FRAME,
    "XLA_FFI_ThreadPool_Schedule_Args": abi.SCHEDULE_ARGS,
    "XLA_FFI_ThreadPool_NumThreads_Args": abi.NUM_THREADS_ARGS,
    "XLA_FFI_Api": abi.API,
}
HEADER = re.sub(r"//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())


def parse_struct(name):
    """Returns the layout that a C compiler gives the header's struct."""
    body = re.search(rf"struct {name} {{(.*?)}}", HEADER, re.DOTALL)[1]
    fields = []
    for declaration in re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", body).split(";")[:-1]:
        *_, c_type, field = declaration.split()
        if "*" in c_type or c_type in ("size_t", "int64_t"):
            fields.append((field, np.int64))
        else:  # A nested struct, or else an int or an enum.
            fields.append((field, parse_struct(c_type) if f"struct {c_type} {{" in HEADER else np.int32))
    return np.dtype(fields, align=True)


@pytest.mark.parametrize("name", STRUCTS)
def test_struct_layout_matches_jax_header(name):
    expected = parse_struct(name)
    assert dict(STRUCTS[name].fields) == {field: expected.fields[field] for field in STRUCTS[name].names}


def test_constants_match_jax_header():
    major, minor = (int(re.search(rf"XLA_FFI_API_{part} (\d+)", HEADER)[1]) for part in ("MAJOR", "MINOR"))
    assert (major, 0) < abi.API_VERSION <= (major, minor)
    assert f"XLA_FFI_Extension_Metadata = {abi.METADATA_EXTENSION_TYPE}," in HEADER


# Each case left out would build a kernel of its own, from vector operations that the others cover.
PORTABLE_CASES = "not -float16 and not e4m3 and not e2m1 and not latent"


def run_tests_in_subprocess(selection, *arguments, **environment):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--numprocesses=0",
        "tests/kernels",
        "-k",
        selection,
        *arguments,
    ]
    process = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:]


def test_kernels_pass_without_vector_extensions():
    """Numba's generic target is SSE2 on x86-64, and NEON on ARM."""
    selection = f"conforms and numba and not float32 and {PORTABLE_CASES}"
    run_tests_in_subprocess(selection, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


def test_kernels_pass_with_the_other_vector_width(tmp_path):
    """The other tests cover this CPU's own instruction set."""
    selection = f"(conforms and numba or outside_its_buffers) and {PORTABLE_CASES}"
    if HAS_BF16_DOT:
        run_tests_in_subprocess(selection, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")
    else:
        run_tests_in_subprocess(
            selection, "-p", "tests.kernels.emulate_avx512", NUMBA_CACHE_DIR=str(tmp_path)
        )
