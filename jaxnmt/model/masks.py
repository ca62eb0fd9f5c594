"""Attention masks and the relative position bias, combined as one additive bias on the scores.

A bias is -inf where a key is masked, and leaves at least one key unmasked for every query.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxnmt.model.blocks import BlockLayout, split_key_blocks, split_query_blocks
from jaxnmt.model.modules import ConfiguredModule
from nmtcore.model.positions import compute_block_layout, compute_relative_buckets


class AttentionMask(NamedTuple):
    """The mask that all self-attention layers of the encoder, or of the decoder, share."""

    segments: Array  # [batch, length]
    is_causal: bool
    layout: BlockLayout
    bias: Array  # [batch * blocks, 1 or heads, size, span]


def compute_cross_bias(target_segments: Array, source_segments: Array) -> Array:
    """[batch, 1, target, source]. A fully masked query attends to every key, to keep its softmax finite."""
    mask = target_segments[:, None, :, None] == source_segments[:, None, None, :]
    return jnp.where(mask | ~mask.any(-1, keepdims=True), 0.0, -jnp.inf)


class AttentionBias(ConfiguredModule):
    """Builds the self-attention bias, and holds the weights of T5's relative position bias."""

    is_causal: bool = False

    def setup(self) -> None:
        shape = self.config.relative_buckets, self.config.heads
        self.relative_bias = (
            self.create_parameter("relative_bias", *shape) if self.config.has_relative_bias else None
        )

    def compute_bias(self, mask: Array, offsets: Array) -> Array:
        """`mask` [batch, queries, keys] is False where masked. `offsets` [queries, keys] is key - query."""
        if self.relative_bias is None:
            return jnp.where(mask[:, None], 0.0, -jnp.inf)
        max_distance = self.config.relative_distance
        buckets = compute_relative_buckets(self.config, self.is_causal)
        bias_by_offset = jnp.asarray(self.relative_bias)[buckets].T
        return jnp.where(
            mask[:, None],
            bias_by_offset[:, offsets.clip(-max_distance, max_distance) + max_distance],
            -jnp.inf,
        )

    def __call__(self, segments: Array) -> AttentionMask:
        """A token attends within its segment. Padding is segment 0, and attends to padding."""
        window = self.config.max_attention_distance
        segments = segments + 1  # Blocks are zero-padded, and even padding tokens must not attend to that.
        layout = BlockLayout(
            *compute_block_layout(segments.shape[1], self.config.self_attention, window, self.is_causal)
        )
        query_segments = split_query_blocks(segments[..., None], layout)
        key_segments = split_key_blocks(segments[..., None], layout)
        key_positions = jnp.arange(key_segments.shape[1]) - layout.before * layout.size
        offsets = key_positions - jnp.arange(layout.size)[:, None]
        window_mask = (offsets >= -window) & (offsets <= (0 if self.is_causal else window))
        bias = self.compute_bias((query_segments == key_segments.mT) & window_mask, offsets)
        return AttentionMask(segments, self.is_causal, layout, bias)

    def step(self, ancestor_mask: Array, write_slot: Array) -> Array:
        """The bias of the decoding step that writes `write_slot`. See KVCache for `ancestor_mask`."""
        _, beam_size, entry_count = ancestor_mask.shape
        distances = (write_slot - jnp.arange(entry_count) // beam_size) % (entry_count // beam_size)
        return self.compute_bias(ancestor_mask, -distances[None])
