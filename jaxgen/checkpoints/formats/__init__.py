"""The published formats of quantised checkpoints. Each file parses one `quant_method` and unpacks it."""

import re
from collections.abc import Mapping
from typing import Any

from jaxgen.checkpoints.formats.awq import AwqFormat
from jaxgen.checkpoints.formats.compressed_tensors import CompressedTensorsFormat
from jaxgen.checkpoints.formats.fp8 import Fp8Format
from jaxgen.checkpoints.formats.gptq import GptqFormat
from jaxgen.checkpoints.formats.interface import Format, get_field
from jaxgen.checkpoints.formats.mxfp4 import Mxfp4Format
from jaxgen.errors import JaxgenError

CONFIG_FIELDS = ("quantization_config", "compression_config")  # Early compressed-tensors used the second.
_FORMATS: dict[str, type[Format]] = {
    "awq": AwqFormat,
    "compressed-tensors": CompressedTensorsFormat,
    "fp8": Fp8Format,
    "gptq": GptqFormat,
    "mxfp4": Mxfp4Format,
}


def find_format(config: Mapping[str, Any]) -> Format | None:
    """Returns the format that a `config.json` declares, or None if its weights are not quantised."""
    sections = (config, config.get("text_config") or {})
    fields = next(
        (section[name] for section in sections for name in CONFIG_FIELDS if section.get(name)), None
    )
    if fields is None:
        return None
    try:
        return _FORMATS[get_field(fields, "quant_method", tuple(_FORMATS))](fields)
    except JaxgenError:
        raise
    except (TypeError, AttributeError, ValueError, re.error) as error:
        raise JaxgenError(f"The config's `quantization_config` is malformed: {error}.") from error
