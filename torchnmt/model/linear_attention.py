"""Linear self-attention (Katharopoulos et al. 2020): weights proportional to φ(query)·φ(key).

Within a block, the weights are computed explicitly. Every other block of the sentence contributes one
sum of φ(key) ⊗ value. A 1 is appended to each value, so that the same sums give the denominator.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnmt.model.attention import DecodeStep, KeyValuePair, SelfAttention
from torchnmt.model.blocks import merge_blocks, split_query_blocks
from torchnmt.model.masks import AttentionMask


def apply_feature_map(x: Tensor) -> Tensor:
    """φ(x) = elu(x) + 1, without the cancellation that would round small values to zero."""
    return torch.where(x > 0, x + 1, x.clamp(max=0).exp())


def divide_safely(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator / (denominator + 1e-12)


class LinearSelfAttention(SelfAttention):
    def attend(
        self, qkv: Tensor, attention_mask: AttentionMask, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        batch_size, length, _ = qkv.shape
        layout = attention_mask.layout
        # Each is [batch * blocks, heads, size, head_size].
        queries, keys, values = self.split_heads(split_query_blocks(qkv, layout))
        queries, keys = apply_feature_map(queries), apply_feature_map(keys)
        values = F.pad(values, [0, 1], value=1.0)
        block_weights = (queries @ keys.transpose(2, 3)) * (attention_mask.bias == 0)
        sums = block_weights @ values
        if length > layout.size:
            segments = split_query_blocks(attention_mask.segments[:, :, None], layout)[:, None]
            kv = KeyValuePair(keys, values)
            sums = sums + self.sum_other_blocks(queries, kv, segments, batch_size, is_preceding=True)
            if not attention_mask.is_causal:
                sums = sums + self.sum_other_blocks(queries, kv, segments, batch_size, is_preceding=False)
        output = self.merge_heads(divide_safely(sums[..., :-1], sums[..., -1:]))
        weights = self.compute_dense_weights(qkv, attention_mask) if need_weights else None
        return merge_blocks(output, batch_size, length), weights

    def sum_other_blocks(
        self, queries: Tensor, kv: KeyValuePair, segments: Tensor, batch_size: int, is_preceding: bool
    ) -> Tensor:
        """The contribution of the preceding or following blocks. `segments` is [batch * blocks, 1, size, 1].

        In a packed row, only the segment at a block's boundary can continue in another block.
        """
        first, last = segments[:, :, :1], segments[:, :, -1:]
        key_segment, query_segment = (last, first) if is_preceding else (first, last)
        block_sums = (kv.keys * (segments == key_segment)).transpose(2, 3) @ kv.values
        # [batch, blocks, blocks]
        block_mask = query_segment.reshape(batch_size, -1, 1) == key_segment.reshape(batch_size, 1, -1)
        block_mask = block_mask.tril(-1) if is_preceding else block_mask.triu(1)
        other_sums = block_mask.to(block_sums.dtype) @ block_sums.view(batch_size, block_mask.size(1), -1)
        masked_queries = queries * (segments == query_segment)
        return masked_queries @ other_sums.view_as(block_sums)

    def compute_dense_weights(self, qkv: Tensor, attention_mask: AttentionMask) -> Tensor:
        """The equivalent attention weights [batch, heads, length, length], for attention maps only."""
        queries, keys, _ = self.split_heads(qkv)
        segments = attention_mask.segments
        mask = segments[:, None, :, None] == segments[:, None, None, :]
        weights = apply_feature_map(queries) @ apply_feature_map(keys).transpose(2, 3)
        weights = weights * (mask.tril() if attention_mask.is_causal else mask)
        return divide_safely(weights, weights.sum(-1, keepdim=True))

    def step(self, x: Tensor, self_kv: Tensor, decode_step: DecodeStep) -> Tensor:
        """An entry is the running sum of φ(key) ⊗ value up to its token, so a step reads only one."""
        queries, keys, values = self.query_key_value(x).view(-1, 3, self.heads, self.head_size).unbind(1)
        values = F.pad(values, [0, 1], value=1.0)
        previous_sums = self_kv.transpose(0, 1)[decode_step.previous_entries]
        kv_sums = previous_sums + apply_feature_map(keys)[..., None] * values[:, :, None]
        self_kv.index_copy_(1, decode_step.new_entries, kv_sums.transpose(0, 1))
        sums = (apply_feature_map(queries)[..., None] * kv_sums).sum(2)
        return self.output(divide_safely(sums[..., :-1], sums[..., -1:]).flatten(1))
