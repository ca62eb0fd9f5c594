"""Scaled dot-product and multi-head attention.

Queries, keys and values are [batch, heads, length, head_size]. A `bias` is added to the scores.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from nmtcore.model.config import ModelConfig
from torchnmt.model.blocks import expand_block_weights, merge_blocks, split_key_blocks, split_query_blocks
from torchnmt.model.masks import AttentionMask
from torchnmt.model.modules import Linear
from torchnmt.ops.paged_attention import KVIndices, compute_paged_attention, write_kv


class KeyValuePair(NamedTuple):
    keys: Tensor
    values: Tensor


class DecodeStep(NamedTuple):
    """The attention inputs that all layers share in one decoding step."""

    new_entries: Tensor  # [rows], the entries of the self-attention tables that this step writes
    previous_entries: Tensor  # [rows], those that each row's parent wrote in the previous step
    self_indices: KVIndices
    cross_indices: KVIndices


class MultiHeadAttention(nn.Module):
    """The base class of self-attention and cross-attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.head_size = config.head_size
        self.scale = config.attention_scale
        self.dropout_rate = config.attention_dropout
        self.output = Linear(config, config.attention_width, config.width)

    def split_heads(self, x: Tensor) -> list[Tensor]:
        """[batch, length, parts * heads * head_size] to `parts` of [batch, heads, length, head_size]."""
        parts = x.view(x.size(0), x.size(1), -1, self.heads, self.head_size)
        return list(parts.permute(2, 0, 3, 1, 4).unbind(0))

    def merge_heads(self, x: Tensor) -> Tensor:
        """[batch, heads, length, head_size] to [batch, length, heads * head_size]."""
        return x.transpose(1, 2).flatten(2)

    def compute_attention(
        self, queries: Tensor, kv: KeyValuePair, bias: Tensor, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the attention output and, if `need_weights`, the weights [batch, heads, queries, keys]."""
        dropout_rate = self.dropout_rate if self.training else 0.0
        if not need_weights:
            attention_output = F.scaled_dot_product_attention(
                queries, kv.keys, kv.values, bias, dropout_rate, scale=self.scale
            )
            return attention_output, None
        scores = (queries * self.scale) @ kv.keys.transpose(-1, -2)
        weights = (scores + bias).softmax(-1)
        return F.dropout(weights, dropout_rate) @ kv.values, weights


class SelfAttention(MultiHeadAttention):
    """Full or local (sliding-window) attention, as `attention_mask` says. Full attention is one block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query_key_value = Linear(config, config.width, 3 * config.attention_width)

    def forward(
        self, x: Tensor, attention_mask: AttentionMask, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        attention_output, weights = self.attend(self.query_key_value(x), attention_mask, need_weights)
        return self.output(attention_output), weights

    def attend(
        self, qkv: Tensor, attention_mask: AttentionMask, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """From `qkv` [batch, length, 3 * heads * head_size] to [batch, length, heads * head_size]."""
        if has_torch_function_unary(qkv):
            return handle_torch_function(
                SelfAttention.attend, (qkv,), self, qkv, attention_mask, need_weights
            )
        layout = attention_mask.layout
        queries, keys_values = qkv.tensor_split([self.heads * self.head_size], -1)
        keys, values = self.split_heads(split_key_blocks(keys_values, layout))
        kv = KeyValuePair(keys, values)
        queries = self.split_heads(split_query_blocks(queries, layout))[0]
        attention_output, weights = self.compute_attention(queries, kv, attention_mask.bias, need_weights)
        if weights is not None:
            weights = expand_block_weights(weights, layout, qkv.size(1))
        return merge_blocks(self.merge_heads(attention_output), qkv.size(0), qkv.size(1)), weights

    def step(self, x: Tensor, self_kv: Tensor, decode_step: DecodeStep) -> Tensor:
        """Decode one position for each row. `x` is [rows, width], and the table `self_kv` is updated."""
        queries, keys_values = self.query_key_value(x).tensor_split([self.heads * self.head_size], -1)
        write_kv(keys_values, self_kv, decode_step.new_entries)
        return self.output(compute_paged_attention(queries, self_kv, decode_step.self_indices, self.scale))


class CrossAttention(MultiHeadAttention):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query = Linear(config, config.width, config.attention_width)
        self.key_value = Linear(config, config.width, 2 * config.attention_width)

    def compute_cross_kv(self, encoder_states: Tensor) -> KeyValuePair:
        keys, values = self.split_heads(self.key_value(encoder_states))
        return KeyValuePair(keys, values)

    def write_cross_kv(self, encoder_states: Tensor, table: Tensor, entries: Tensor) -> None:
        write_kv(self.key_value(encoder_states), table, entries)

    def forward(
        self, x: Tensor, cross_kv: KeyValuePair, bias: Tensor, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        queries = self.split_heads(self.query(x))[0]
        attention_output, weights = self.compute_attention(queries, cross_kv, bias, need_weights)
        return self.output(self.merge_heads(attention_output)), weights

    def step(self, x: Tensor, cross_kv: Tensor, decode_step: DecodeStep) -> Tensor:
        queries = self.query(x)
        return self.output(compute_paged_attention(queries, cross_kv, decode_step.cross_indices, self.scale))
