"""The C structs of XLA's foreign function interface, as in `xla/ffi/api/c_api.h`.

A struct is declared up to the last field in use. Pointers are 64-bit integers.
"""

import numpy as np

API_VERSION = 0, 3  # Major and minor.
METADATA_EXTENSION_TYPE = 1


def _declare_struct(*fields: str | tuple[str, np.dtype | type]) -> np.dtype:
    return np.dtype([(field, np.int64) if isinstance(field, str) else field for field in fields], align=True)


_HEADER = "struct_size", "extension_start"

API_VERSION_STRUCT = _declare_struct(*_HEADER, ("major_version", np.int32), ("minor_version", np.int32))
EXTENSION = _declare_struct("struct_size", ("type", np.int32), "next")
METADATA_EXTENSION = _declare_struct(("extension_base", EXTENSION), "metadata")
METADATA = _declare_struct("struct_size", ("api_version", API_VERSION_STRUCT), ("traits", np.int32))
BUFFER = _declare_struct(*_HEADER, ("dtype", np.int32), "data", "rank", "dims")
ARGS = _declare_struct(*_HEADER, "size", "types", "args")
RETS = _declare_struct(*_HEADER, "size", "types", "rets")
CALL_FRAME = _declare_struct(*_HEADER, "api", "ctx", ("stage", np.int32), ("args", ARGS), ("rets", RETS))
SCHEDULE_ARGS = _declare_struct(*_HEADER, "ctx", "task", "data")
NUM_THREADS_ARGS = _declare_struct(*_HEADER, "ctx", "num_threads")
API = _declare_struct(
    *_HEADER,
    ("api_version", API_VERSION_STRUCT),
    "internal_api",
    "XLA_FFI_Error_Create",
    "XLA_FFI_Error_GetDetails",
    "XLA_FFI_Error_Destroy",
    "XLA_FFI_Handler_Register",
    "XLA_FFI_Stream_Get",
    "XLA_FFI_Type_Register",
    "XLA_FFI_InvokeContext_Get",
    "XLA_FFI_State_Set",
    "XLA_FFI_State_Get",
    "XLA_FFI_DeviceMemory_Allocate",
    "XLA_FFI_DeviceMemory_Free",
    "XLA_FFI_ThreadPool_Schedule",
    "XLA_FFI_ThreadPool_NumThreads",
)
