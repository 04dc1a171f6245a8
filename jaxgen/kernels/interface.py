"""What a back end implements. The model calls these operations and knows no platform."""

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxgen.cache.kinds import Latent, RecurrentState, SharedPages
from jaxgen.cache.paged import NO_PAGE, BlockTable, Pages
from jaxgen.cache.spec import ModelSpec
from jaxgen.kernels.grouped_matmul_interface import GroupedMatmul
from jaxgen.kernels.operands import Heads, Normalisation, Projection, RelativeBias, Scoring

_COPIES_PER_PASS = 32


@dataclass(frozen=True)
class Matmul(abc.ABC):
    """A matmul with weights, fused with the elementwise work around it."""

    name: ClassVar[str]
    skips_padding: ClassVar[bool] = False  # Whether tokens that are not live cost nothing.

    @abc.abstractmethod
    def __call__(
        self,
        inputs: Float[Array, "tokens inputs"],
        projection: Projection,
        is_live: Bool[Array, "tokens"],
        *,
        norm: Normalisation | None = None,
        gate: Projection | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *outputs"] | None = None,
    ) -> Float[Array, "tokens *outputs"]:
        """With x = norm(inputs), returns `residual + activation(gate(x)) * projection(x)`.

        Without `gate`, `activation` applies to the projection. Outputs that are not live are undefined.
        """

    def compute_logsumexp(
        self, logits: Float[Array, "tokens vocab"], is_live: Bool[Array, "tokens"]
    ) -> Float[Array, "tokens"]:
        """Reduces the head's outputs. The result is 0 for a token that is not live."""
        return jnp.where(is_live, jax.nn.logsumexp(logits, axis=1), 0)


class AttentionMetadata(struct.PyTreeNode):
    """Where one group's tokens are stored, and which keys each of them sees."""

    positions: Int[Array, "tokens"]  # -1 marks padding.
    key_counts: Int[Array, "tokens"]  # A token sees its row's keys before this index.
    rows: Int[Array, "tokens"]  # A row's tokens are adjacent, at consecutive positions.
    table: BlockTable
    is_decode: bool = struct.field(pytree_node=False)  # All rows have equally many tokens, in order.
    is_causal: bool = struct.field(pytree_node=False, default=True)  # Otherwise a row has one key count.
    use_cascade: bool = struct.field(pytree_node=False, default=False)

    def find_slots(self, page_size: int) -> tuple[Int[Array, "tokens"], Int[Array, "tokens"]]:
        """Returns each token's page id, which is NO_PAGE for padding, and its slot in that page."""
        column, slot = divmod(self.positions, page_size)
        page = self.table.at[self.rows, column].get(mode="fill", fill_value=NO_PAGE)
        return jnp.where(self.positions >= 0, page, NO_PAGE), slot


@dataclass(frozen=True)
class PagedAttention(abc.ABC):
    """A page layout, and attention over it. The methods see one device's share of each array."""

    name: ClassVar[str]
    page_size: ClassVar[int] = 64
    axes: ClassVar[tuple[str | None, ...]] = ("pages", "heads")  # The logical axes of a pool's arrays.
    has_cascade_program: ClassVar[bool] = False  # Whether `use_cascade` changes the program.

    @abc.abstractmethod
    def get_pool_shapes(self, spec: ModelSpec, page_count: int) -> tuple[jax.ShapeDtypeStruct, ...]: ...

    def get_latent_shapes(self, spec: ModelSpec, page_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the pool of a `Latent` layer: its vectors, and their scales if they are 8-bit."""
        slots, dtype = (page_count, 1, self.page_size), spec.storage_dtype
        scales = (jax.ShapeDtypeStruct((*slots, 1), jnp.float32),) * (dtype.itemsize == 1)
        return jax.ShapeDtypeStruct((*slots, spec.head_dim), dtype), *scales

    def get_layer_shapes(self, layer: ModelSpec, page_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the pool of one of `ModelSpec.layer_specs`."""
        match layer.layer_caches[0]:
            case SharedPages():
                return ()
            case Latent():
                return self.get_latent_shapes(layer, page_count)
            case RecurrentState(heads=heads, shapes=shapes):
                return tuple(
                    jax.ShapeDtypeStruct((page_count, heads, *shape), jnp.float32) for shape in shapes
                )
        return self.get_pool_shapes(layer, page_count)

    @abc.abstractmethod
    def plan(self, metadata: AttentionMetadata) -> Any:
        """Computes what `__call__` needs of `metadata`, once for all layers."""

    @abc.abstractmethod
    def __call__(
        self, heads: Heads, pages: Pages, plan: Any, scoring: Scoring, relative_bias: RelativeBias
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
        """Stores any keys and values of `heads`, then attends. Outputs for padding are undefined."""

    def allocate(self, shape: jax.ShapeDtypeStruct) -> Array:
        """Returns one array of an empty pool."""
        return jnp.zeros(shape.shape, shape.dtype)

    def copy_pages(
        self, layers: tuple[Pages, ...], sources: Int[Array, "copies"], targets: Int[Array, "copies"]
    ) -> tuple[Pages, ...]:
        """Copies each source page onto its target, unless that is NO_PAGE. No target is also a source."""
        size = math.gcd(len(targets), _COPIES_PER_PASS)
        order = jnp.argsort(targets).reshape(-1, size)

        def copy_some(index: Int[Array, ""], layers: tuple[Pages, ...]) -> tuple[Pages, ...]:
            source, target = sources[order[index]], targets[order[index]]
            return jax.tree.map(
                lambda pool: pool.at[target].set(pool.at[source].get(mode="clip"), mode="drop"), layers
            )

        return jax.lax.fori_loop(0, -(-(targets != NO_PAGE).sum() // size), copy_some, layers)


class Kernels(NamedTuple):
    """The back ends of a loaded model."""

    matmul: Matmul
    attention: PagedAttention
    grouped_matmul: GroupedMatmul | None = None  # For experts. Without one, they use the reference.
