"""Basic modules: linear projection, normalisation and dropout."""

import zlib

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxnmt.model.functional import hash_uint32
from jaxnmt.model.matmul import ComputeOptions, project
from nmtcore.model.config import ModelConfig


class ConfiguredModule(nn.Module):
    config: ModelConfig
    compute_options: ComputeOptions = ComputeOptions()

    def create_parameter(self, name: str, *shape: int) -> Array:
        """Declare a parameter. Both twins take initial values from `nmtcore.model.weights`."""
        return self.param(name, nn.initializers.zeros, shape)


class Linear(ConfiguredModule):
    out_features: int = 0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = project(x, self.create_parameter("weight", self.out_features, x.shape[-1]), self.compute_options)
        return y + self.create_parameter("bias", self.out_features) if self.config.biases else y


class Norm(ConfiguredModule):
    """LayerNorm or RMSNorm, depending on `config.norm`."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        is_layer_norm = self.config.norm == "layer"
        if is_layer_norm:
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.norm_epsilon)
        x = x * self.create_parameter("gain", self.config.width)
        return x + self.create_parameter("bias", self.config.width) if is_layer_norm else x


class Dropout(nn.Module):
    rate: float

    def __call__(self, x: Array, dropout_seed: Array | None) -> Array:
        """`dropout_seed` is uint32 [2]: a seed, and the index of the batch shard `x`. None disables dropout.

        The mask is a hash of the seed, this module's path and each element's index in the global batch.
        Renaming a Flax attribute therefore changes the masks.
        """
        if dropout_seed is None or self.rate == 0:
            return x
        module_seed = hash_uint32(dropout_seed[0] ^ jnp.uint32(zlib.crc32("/".join(self.path).encode())))
        indices = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape) + dropout_seed[1] * jnp.uint32(x.size)
        random_bits = hash_uint32(indices * jnp.uint32(0x9E3779B1) + module_seed)
        keep_mask = random_bits >= jnp.uint32(self.rate * 2**32)
        return jnp.where(keep_mask, x / (1 - self.rate), 0)
