"""The options of `load`."""

import os
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from jaxgen.errors import JaxgenError
from jaxgen.settings.options import PositiveCount
from jaxgen.settings.schema import Options, option


def _get_dtype_name(dtype: Any) -> Any:
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype


Location = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]
DType = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_get_dtype_name)]


class ModelOptions(Options):
    model: Location = option(..., "A checkpoint's hub name, directory or URL.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    tokenizer: Location | None = option(None, "Another checkpoint to take the tokenizer from.")
    chat_template: Location | None = option(
        None, "A Jinja chat template to use instead of the checkpoint's: its file, or its text."
    )
    adapter: Location | None = option(None, "A PEFT LoRA to merge into the weights: a hub name or directory.")
    dtype: DType | None = option(None, "Of the weights. By default the checkpoint's.")
    int8_weights: bool = option(False, "Quantise the weights while loading them.")
    int8_cache: bool = option(False, "Keep keys and values as int8.")
    fp8_weights: bool = option(
        False,
        "Run the blocks' matmuls in fp8, with a scale for each token. It is fast on GPUs that have fp8.",
    )
    fp8_cache: bool = option(False, "Keep keys and values as fp8.")
    speculation: bool | Literal["auto"] = option(
        "auto",
        "Draft tokens from a row's own text, and verify them in one step. `auto`: in a small batch.",
    )
    draft_model: Location | None = option(
        None, "A small checkpoint with the same vocabulary, to draft instead."
    )
    mesh: dict[str, PositiveCount] | None = option(
        None,
        "Devices along `data` and `tensor`. By default all, as replicas of the smallest copy that fits well.",
    )
    batch_size: PositiveCount | None = option(
        None, "Most running rows on a replica. By default planned from memory."
    )
    cache_tokens: PositiveCount | None = option(
        None, "The size of an attention group's KV cache. By default what memory allows."
    )

    @model_validator(mode="after")
    def _check_quantisation(self) -> Self:
        for part in ("weights", "cache"):
            if getattr(self, f"int8_{part}") and getattr(self, f"fp8_{part}"):
                raise JaxgenError(f"Set `int8_{part}` or `fp8_{part}`, not both.")
        return self

    @property
    def quantised_dtype(self) -> str | None:
        return "int8" if self.int8_weights else "float8_e4m3fn" if self.fp8_weights else None
