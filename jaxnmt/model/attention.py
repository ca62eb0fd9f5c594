"""Scaled dot-product and multi-head attention.

Queries, keys and values are [batch, heads, length, head_size]. A `bias` is added to the scores.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnmt.model.blocks import expand_block_weights, split_key_blocks, split_query_blocks
from jaxnmt.model.masks import AttentionMask
from jaxnmt.model.matmul import AttentionKernel, matmul
from jaxnmt.model.modules import ConfiguredModule, Dropout, Linear


class KeyValuePair(NamedTuple):
    keys: Array
    values: Array


class DecodeStep(NamedTuple):
    """The attention inputs that all layers share in one decoding step."""

    write_slot: Array  # [], the slot of the KV cache that this step writes
    parents: Array  # [batch, beams], each beam's parent in the previous step
    self_bias: Array  # [batch, 1 or heads, beams, slots * beams]
    cross_bias: Array  # [batch, 1, 1, source]


def flash_attention(
    queries: Array, keys: Array, values: Array, bias: Array, scale: float, kernel: AttentionKernel
) -> Array:
    """Fused attention in bf16. `bias` is used as a mask, so it must hold only 0 and -inf."""
    queries, keys, values = (x.astype(jnp.bfloat16).transpose(0, 2, 1, 3) for x in (queries, keys, values))
    attention_output = jax.nn.dot_product_attention(
        queries, keys, values, mask=bias == 0, scale=scale, implementation=kernel
    )
    return attention_output.transpose(0, 2, 1, 3).astype(jnp.float32)


class MultiHeadAttention(ConfiguredModule):
    """The base class of self-attention and cross-attention."""

    def setup(self) -> None:
        self.output = Linear(self.config, self.compute_options, self.config.width)
        self.dropout = Dropout(self.config.attention_dropout)

    def split_heads(self, x: Array) -> list[Array]:
        """[batch, length, parts * heads * head_size] to `parts` of [batch, heads, length, head_size]."""
        parts = x.reshape(*x.shape[:2], -1, self.config.heads, self.config.head_size)
        return list(parts.transpose(2, 0, 3, 1, 4))

    def merge_heads(self, x: Array) -> Array:
        """Concatenate the heads and apply the output projection: [batch, length, width]."""
        batch_size, _, length, _ = x.shape
        return self.output(x.transpose(0, 2, 1, 3).reshape(batch_size, length, -1))

    def compute_attention(
        self, queries: Array, kv: KeyValuePair, bias: Array, dropout_seed: Array | None
    ) -> tuple[Array, Array]:
        """Return the attention output, and the attention weights [batch, heads, queries, keys]."""
        scale, flash_kernel = self.config.attention_scale, self.compute_options.flash
        scores = matmul(queries * scale, kv.keys.mT, self.compute_options)
        weights = jax.nn.softmax(scores + bias)
        if flash_kernel and queries.shape[2] % 2 == kv.keys.shape[2] % 2 == 0:  # cuDNN needs even lengths.
            return flash_attention(queries, kv.keys, kv.values, bias, scale, flash_kernel), weights
        return matmul(self.dropout(weights, dropout_seed), kv.values, self.compute_options), weights


class SelfAttention(MultiHeadAttention):
    """Full or local (sliding-window) attention, as `attention_mask` says. Full attention is one block."""

    def setup(self) -> None:
        super().setup()
        self.query_key_value = Linear(self.config, self.compute_options, 3 * self.config.attention_width)

    def __call__(
        self, x: Array, attention_mask: AttentionMask, dropout_seed: Array | None
    ) -> tuple[Array, Array]:
        batch_size, length, width = x.shape
        layout = attention_mask.layout
        queries, keys_values = jnp.split(self.query_key_value(x), [self.config.attention_width], -1)
        kv = KeyValuePair(*self.split_heads(split_key_blocks(keys_values, layout)))
        queries = self.split_heads(split_query_blocks(queries, layout))[0]
        attention_output, weights = self.compute_attention(queries, kv, attention_mask.bias, dropout_seed)
        output = self.merge_heads(attention_output).reshape(batch_size, -1, width)[:, :length]
        return output, expand_block_weights(weights, layout, length)

    def create_self_kv(self, batch_size: int, beam_size: int, slot_count: int) -> KeyValuePair:
        zeros = jnp.zeros((batch_size, self.config.heads, slot_count * beam_size, self.config.head_size))
        return KeyValuePair(zeros, zeros)

    def step(self, x: Array, self_kv: KeyValuePair, decode_step: DecodeStep) -> tuple[Array, KeyValuePair]:
        """Decode one position for each beam. `x` is [batch, beams, width]."""
        queries, keys, values = self.split_heads(self.query_key_value(x))
        offset = decode_step.write_slot * x.shape[1]
        self_kv = KeyValuePair(
            jax.lax.dynamic_update_slice_in_dim(self_kv.keys, keys, offset, axis=2),
            jax.lax.dynamic_update_slice_in_dim(self_kv.values, values, offset, axis=2),
        )
        attention_output, _ = self.compute_attention(queries, self_kv, decode_step.self_bias, None)
        return self.merge_heads(attention_output), self_kv


class CrossAttention(MultiHeadAttention):
    def setup(self) -> None:
        super().setup()
        self.query = Linear(self.config, self.compute_options, self.config.attention_width)
        self.key_value = Linear(self.config, self.compute_options, 2 * self.config.attention_width)

    def compute_cross_kv(self, encoder_states: Array) -> KeyValuePair:
        return KeyValuePair(*self.split_heads(self.key_value(encoder_states)))

    def __call__(
        self, x: Array, cross_kv: KeyValuePair, bias: Array, dropout_seed: Array | None
    ) -> tuple[Array, Array]:
        queries = self.split_heads(self.query(x))[0]
        attention_output, weights = self.compute_attention(queries, cross_kv, bias, dropout_seed)
        return self.merge_heads(attention_output), weights

    def step(self, x: Array, cross_kv: KeyValuePair, decode_step: DecodeStep) -> Array:
        return self(x, cross_kv, decode_step.cross_bias, None)[0]
