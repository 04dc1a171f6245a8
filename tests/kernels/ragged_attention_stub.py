"""The contract of JAX's TPU kernel, in NumPy, since the kernel itself needs a TPU."""

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged


def run_ragged_attention_stub(*arrays, sm_scale, sliding_window, soft_cap, **_):
    """JAX's own code validates the inputs. Tokens that belong to no row get NaN."""

    def compute_on_host(*arrays):
        queries, pool, lengths, table, ends, count = map(np.asarray, arrays)
        output = np.full(queries.shape, np.nan, np.float32)
        assert count[0] >= 1 and ends[0] == 0 and table.max() < len(pool)
        for row in range(count[0]):
            size, length, tokens = ends[row + 1] - ends[row], lengths[row], slice(ends[row], ends[row + 1])
            assert 0 < size <= length
            stored = pool[table[row]].reshape(-1, *pool.shape[2:])[:length].astype(np.float32)
            keys, values = (
                stored[:, part::2].repeat(2 * queries.shape[1] // pool.shape[2], 1) for part in (0, 1)
            )
            distance = np.arange(length - size, length)[:, None] - np.arange(len(stored))
            scores = np.einsum("qhd,khd->hqk", queries[tokens].astype(np.float32), keys) * sm_scale
            scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
            weights = np.exp(scores) * ((distance >= 0) & (distance < (sliding_window or length)))
            output[tokens] = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)
        return output.astype(queries.dtype)

    ragged.static_validate_inputs(*arrays)
    return jax.pure_callback(compute_on_host, jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype), *arrays)
