"""Linear self-attention (Katharopoulos et al. 2020): weights proportional to φ(query)·φ(key).

Within a block, the weights are computed explicitly. Every other block of the sentence contributes one
sum of φ(key) ⊗ value. A 1 is appended to each value, so that the same sums give the denominator.
"""

import jax.numpy as jnp
from jax import Array

from jaxnmt.model.attention import DecodeStep, KeyValuePair, SelfAttention
from jaxnmt.model.blocks import split_query_blocks
from jaxnmt.model.functional import gather_batched
from jaxnmt.model.masks import AttentionMask
from jaxnmt.model.matmul import ComputeOptions, matmul


def apply_feature_map(x: Array) -> Array:
    """φ(x) = elu(x) + 1, without the cancellation that would round small values to zero."""
    return jnp.where(x > 0, x + 1, jnp.exp(jnp.where(x > 0, 0, x)))


def divide_safely(numerator: Array, denominator: Array) -> Array:
    return numerator / (denominator + 1e-12)


class LinearSelfAttention(SelfAttention):
    def __call__(
        self, x: Array, attention_mask: AttentionMask, dropout_seed: Array | None
    ) -> tuple[Array, Array]:
        batch_size, length, width = x.shape
        layout = attention_mask.layout
        qkv = self.query_key_value(x)
        # Each is [batch * blocks, heads, size, head_size].
        queries, keys, values = self.split_heads(split_query_blocks(qkv, layout))
        queries, keys = apply_feature_map(queries), apply_feature_map(keys)
        values = jnp.concatenate([values, jnp.ones_like(values[..., :1])], -1)
        block_weights = matmul(queries, keys.mT, self.compute_options) * (attention_mask.bias == 0)
        sums = matmul(block_weights, values, self.compute_options)
        if length > layout.size:
            segments = split_query_blocks(attention_mask.segments[..., None], layout)[:, None]
            kv = KeyValuePair(keys, values)
            sums += self.sum_other_blocks(queries, kv, segments, batch_size, is_preceding=True)
            if not attention_mask.is_causal:
                sums += self.sum_other_blocks(queries, kv, segments, batch_size, is_preceding=False)
        output = self.merge_heads(divide_safely(sums[..., :-1], sums[..., -1:]))
        output = output.reshape(batch_size, -1, width)[:, :length]
        return output, self.compute_dense_weights(qkv, attention_mask)

    def sum_other_blocks(
        self, queries: Array, kv: KeyValuePair, segments: Array, batch_size: int, is_preceding: bool
    ) -> Array:
        """The contribution of the preceding or following blocks. `segments` is [batch * blocks, 1, size, 1].

        In a packed row, only the segment at a block's boundary can continue in another block.
        """
        first, last = segments[:, :, :1], segments[:, :, -1:]
        key_segment, query_segment = (last, first) if is_preceding else (first, last)
        block_sums = matmul((kv.keys * (segments == key_segment)).mT, kv.values, self.compute_options)
        # [batch, blocks, blocks]
        block_mask = query_segment.reshape(batch_size, -1, 1) == key_segment.reshape(batch_size, 1, -1)
        block_mask = jnp.tril(block_mask, -1) if is_preceding else jnp.triu(block_mask, 1)
        other_sums = matmul(block_mask, block_sums.reshape(*block_mask.shape[:2], -1), ComputeOptions())
        masked_queries = queries * (segments == query_segment)
        return matmul(masked_queries, other_sums.reshape(block_sums.shape), self.compute_options)

    def compute_dense_weights(self, qkv: Array, attention_mask: AttentionMask) -> Array:
        """The equivalent attention weights [batch, heads, length, length], for attention maps only."""
        queries, keys, _ = self.split_heads(qkv)
        segments = attention_mask.segments
        mask = segments[:, None, :, None] == segments[:, None, None, :]
        weights = matmul(apply_feature_map(queries), apply_feature_map(keys).mT, self.compute_options)
        weights *= jnp.tril(mask) if attention_mask.is_causal else mask
        return divide_safely(weights, weights.sum(-1, keepdims=True))

    def create_self_kv(self, batch_size: int, beam_size: int, slot_count: int) -> KeyValuePair:
        """Each beam's running sums of φ(key) and of φ(key) ⊗ value, whose size is constant."""
        shape = batch_size, beam_size, self.config.heads, self.config.head_size
        return KeyValuePair(jnp.zeros((*shape, 1)), jnp.zeros((*shape, self.config.head_size)))

    def step(self, x: Array, self_kv: KeyValuePair, decode_step: DecodeStep) -> tuple[Array, KeyValuePair]:
        queries, keys, values = (part.swapaxes(1, 2) for part in self.split_heads(self.query_key_value(x)))
        queries, keys = apply_feature_map(queries)[..., None], apply_feature_map(keys)[..., None]
        key_sums = gather_batched(self_kv.keys, decode_step.parents) + keys
        value_sums = gather_batched(self_kv.values, decode_step.parents) + keys * values[..., None, :]
        attention_output = divide_safely((queries * value_sums).sum(3), (queries * key_sums).sum(3))
        return self.merge_heads(attention_output.swapaxes(1, 2)), KeyValuePair(key_sums, value_sums)
