import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgen.checksum import compute_checksum


def test_checksum_is_independent_of_sharding():
    array = np.arange(64, dtype=np.float32).reshape(8, 8)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    for axes in [(), (("x", "y"),), ("x", "y")]:
        sharded = jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))
        assert compute_checksum(sharded) == compute_checksum(array)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_checksum_depends_on_every_value_and_its_index(dtype):
    array = np.arange(16).reshape(4, 4).astype(dtype)
    variants = [array, array.T, array[::-1], array[:, ::-1], -array, array.reshape(2, 8)]
    variants += [array + (array == value).astype(dtype) for value in range(16)]
    assert len(set(map(compute_checksum, variants))) == len(variants)
