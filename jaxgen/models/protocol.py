"""What decoding needs from a model."""

from typing import Any, Protocol

from flax import struct
from jaxtyping import Array, Float

from jaxgen.cache.paged import Cache
from jaxgen.cache.spec import ModelSpec
from jaxgen.cache.tokens import Tokens


class Model(Protocol):
    """A pytree of weights with one forward, which prefill and decoding share."""

    @property
    def spec(self) -> ModelSpec: ...

    def __call__(self, tokens: Tokens, cache: Cache) -> tuple[Any, Cache]:
        """Adds `tokens` to the cache, and returns hidden states: arrays that start with the token axis."""
        ...

    def logits(self, hidden: Any) -> Float[Array, "tokens vocab"]: ...


class ModelWithEncoder(Model, Protocol):
    def encode(self, tokens: Tokens, cache: Cache) -> Cache:
        """Runs the encoder over whole prompts, and stores what the decoder's layers will read of them."""
        ...


class LinenModel(struct.PyTreeNode):
    """Binds a Linen module, which has the protocol's `__call__` and `logits`, to its variables."""

    module: Any = struct.field(pytree_node=False)
    variables: Any
    spec: ModelSpec = struct.field(pytree_node=False)

    def __call__(self, tokens: Tokens, cache: Cache) -> tuple[Float[Array, "tokens embed"], Cache]:
        return self.module.apply(self.variables, tokens, cache)

    def logits(self, hidden: Float[Array, "tokens embed"]) -> Float[Array, "tokens vocab"]:
        return self.module.apply(self.variables, hidden, method="logits")
