"""Attention masks and the relative position bias, combined as one additive bias on the scores.

A bias is -inf where a key is masked, and leaves at least one key unmasked for every query.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig
from nmtcore.model.positions import compute_block_layout, compute_relative_buckets
from torchnmt.model.blocks import BlockLayout, split_key_blocks, split_query_blocks
from torchnmt.model.modules import create_parameter


class AttentionMask(NamedTuple):
    """The mask that all self-attention layers of the encoder, or of the decoder, share."""

    segments: Tensor  # [batch, length]
    is_causal: bool
    layout: BlockLayout
    bias: Tensor  # [batch * blocks, 1 or heads, size, span]


def compute_cross_bias(target_segments: Tensor, source_segments: Tensor) -> Tensor:
    """[batch, 1, target, source]. A fully masked query attends to every key, to keep its softmax finite."""
    mask = target_segments[:, None, :, None] == source_segments[:, None, None, :]
    return torch.where(mask | ~mask.any(-1, keepdim=True), 0.0, -torch.inf)


class AttentionBias(nn.Module):
    """Builds the self-attention bias, and holds the weights of T5's relative position bias."""

    buckets: Tensor

    def __init__(self, config: ModelConfig, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.is_blockwise = True  # If False, any length is one block, with the same result.
        self.attention_type = config.self_attention
        self.window = config.max_attention_distance
        self.max_distance = config.relative_distance
        self.relative_bias = (
            create_parameter(config.relative_buckets, config.heads) if config.has_relative_bias else None
        )
        buckets = torch.tensor(compute_relative_buckets(config, is_causal))
        self.register_buffer("buckets", buckets, persistent=False)

    def look_up_offsets(self, offsets: Tensor) -> Tensor | None:
        """The relative position bias [heads, ...] of `offsets` [...], which are key - query."""
        if self.relative_bias is None:
            return None
        bias_by_offset = self.relative_bias[self.buckets].t().contiguous()
        return bias_by_offset[:, offsets.clamp(-self.max_distance, self.max_distance) + self.max_distance]

    def compute_bias(self, mask: Tensor, offsets: Tensor) -> Tensor:
        """`mask` [batch, queries, keys] is False where masked. `offsets` is [queries, keys]."""
        position_bias = self.look_up_offsets(offsets)
        if position_bias is None:
            return torch.where(mask[:, None], 0.0, -torch.inf)
        return torch.where(mask[:, None], position_bias, -torch.inf)

    def forward(self, segments: Tensor) -> AttentionMask:
        """A token attends within its segment. Padding is segment 0, and attends to padding."""
        segments = segments + 1  # Blocks are zero-padded, and even padding tokens must not attend to that.
        size, before, after = segments.size(1), 0, 0
        if self.is_blockwise:
            size, before, after = compute_block_layout(size, self.attention_type, self.window, self.is_causal)
        layout = BlockLayout(size, before, after)
        query_segments = split_query_blocks(segments[:, :, None], layout)
        key_segments = split_key_blocks(segments[:, :, None], layout)
        positions = torch.arange(key_segments.size(1), dtype=torch.int32, device=segments.device)
        offsets = positions - before * size - positions[:size, None]
        window_mask = (offsets >= -self.window) & (offsets <= (0 if self.is_causal else self.window))
        bias = self.compute_bias((query_segments == key_segments.transpose(1, 2)) & window_mask, offsets)
        return AttentionMask(segments, self.is_causal, layout, bias)

    def step(self, key_count: int) -> Tensor | None:
        """The relative position bias [heads, key_count] of a decoding step, newest key first."""
        return self.look_up_offsets(torch.arange(0, -key_count, -1, device=self.buckets.device))
