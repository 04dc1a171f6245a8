"""One file a family, named for its `model_type`.

Each has `architecture(config)`, and `sources(config)`, which names each module in a checkpoint.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jaxgen.errors import JaxgenError

# Unless a family lists one in its `HANDLED_FIELDS`.
_UNSUPPORTED_FIELDS = (
    "add_cross_attention",
    "use_bidirectional_attention",
    "per_layer_config",
    "transformers_weights",
)


def find_family(config: Mapping[str, Any]) -> ModuleType:
    """Returns the module for a `config.json`, if that describes a model which generates text."""
    model_type = config.get("model_type")
    known = [module.name for module in pkgutil.iter_modules(__path__)]
    if model_type not in known:
        raise JaxgenError(
            f"The config's `model_type` {model_type!r} is not supported. These are: {', '.join(known)}."
        )
    family = importlib.import_module(f"{__name__}.{model_type}")
    for name in _UNSUPPORTED_FIELDS:
        value = config.get(name) or (config.get("text_config") or {}).get(name)
        if value and name not in getattr(family, "HANDLED_FIELDS", ()):
            raise JaxgenError(f"The config sets `{name}` to {value!r}, which is not supported.")
    for name in config.get("architectures") or ():
        if name.endswith(("Classification", "QuestionAnswering", "EncoderModel")):
            raise JaxgenError(f"The architecture {name} does not generate text.")
    return family
