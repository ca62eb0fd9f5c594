"""Array functions that the model and the search share."""

import jax.numpy as jnp
from jax import Array


def gather_batched(values: Array, indices: Array) -> Array:
    """Index `values` [batch, n, ...] with `indices` [batch, k], giving [batch, k, ...]."""
    return values[jnp.arange(len(values))[:, None], indices]


def hash_uint32(x: Array) -> Array:
    """A 32-bit integer hash. Unlike JAX's RNG, it is cheap and Torch can reproduce it."""
    for _ in range(2):
        x = (x ^ (x >> 16)) * jnp.uint32(0x45D9F3B)
    return x ^ (x >> 16)
