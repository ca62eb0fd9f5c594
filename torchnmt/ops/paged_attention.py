"""Paged attention: each row has one query, and a list of entries in a table of keys and values.

A table is [2 * heads, entries, head_size]: keys, then values. It is head-major for sequential reads. Nothing
is copied when beams branch or sentences finish, and a row's result does not depend on the other rows.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

# Torch warns once, on first use, that sparse CSR tensors are in beta. Trigger that warning silently.
with warnings.catch_warnings(action="ignore"):
    torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1))


class KVIndices(NamedTuple):
    """The keys that each head of each row attends to, in CSR format. All layers of one step share it."""

    indices: Tensor  # [heads * rows * keys], into a table that is viewed as [-1, head_size]
    offsets: Tensor  # [heads * rows + 1], where each query's `indices` start
    bias: Tensor  # [heads * rows * keys], added to the scores


def build_kv_indices(
    entries: Tensor, heads: int, entry_count: int, position_bias: Tensor | None
) -> KVIndices:
    """`entries` [rows, keys] is padded with 0. `position_bias` is [heads, keys]."""
    indices = (torch.arange(heads, device=entries.device) * entry_count)[:, None, None] + entries
    offsets = torch.arange(0, indices.numel() + 1, entries.size(1), device=entries.device)
    bias = torch.where(entries == 0, -torch.inf, 0.0).expand_as(indices)
    bias = bias.contiguous() if position_bias is None else bias + position_bias[:, None]
    return KVIndices(indices.view(-1), offsets, bias.reshape(-1))


def write_kv(keys_values: Tensor, table: Tensor, entries: Tensor) -> None:
    """Copy `keys_values` [..., 2 * heads * head_size] to `entries` [...] of `table`."""
    if has_torch_function_unary(keys_values):
        return handle_torch_function(write_kv, (keys_values,), keys_values, table, entries)
    parts = keys_values.reshape(-1, table.size(0), table.size(2)).transpose(0, 1)
    table.index_copy_(1, entries.flatten(), parts)
    return None


def compute_gathered_scores(queries: Tensor, keys: Tensor, kv_indices: KVIndices, scale: float) -> Tensor:
    """The scores [heads * rows * keys] of `queries` [heads * rows, head_size], on any device."""
    gathered_keys = keys[kv_indices.indices].view(queries.size(0), -1, queries.size(1))
    return (gathered_keys @ queries[:, :, None]).view(-1) * scale + kv_indices.bias


def compute_sparse_scores(queries: Tensor, keys: Tensor, kv_indices: KVIndices, scale: float) -> Tensor:
    """The same scores without copying keys. Torch's CPU kernel accepts our unsorted, repeated indices."""
    indices, offsets, bias = kv_indices
    shape = [queries.size(0), keys.size(0)]
    sparse_bias = torch.sparse_csr_tensor(offsets, indices, bias, shape, dtype=keys.dtype)
    return torch.ops.aten.sparse_sampled_addmm(sparse_bias, queries, keys.t(), alpha=scale).values()


def compute_paged_attention(queries: Tensor, table: Tensor, kv_indices: KVIndices, scale: float) -> Tensor:
    """Attend with `queries` [rows, heads * head_size], and return a tensor of the same shape."""
    if has_torch_function_unary(queries):
        return handle_torch_function(compute_paged_attention, (queries,), queries, table, kv_indices, scale)
    row_count, heads, head_size = queries.size(0), table.size(0) // 2, table.size(2)
    flat_queries = queries.view(row_count, heads, head_size).transpose(0, 1).flatten(0, 1)
    flat_table = table.view(-1, head_size)
    is_sparse = flat_table.is_cpu
    if not torch.jit.is_scripting():  # `torch.export` cannot trace sparse tensors.
        is_sparse = is_sparse and not torch.compiler.is_exporting()
    if is_sparse:
        scores = compute_sparse_scores(flat_queries, flat_table, kv_indices, scale)
    else:
        scores = compute_gathered_scores(flat_queries, flat_table, kv_indices, scale)
    weights = scores.view(flat_queries.size(0), -1).softmax(-1).view(-1)
    values = table[heads:].view(-1, head_size)
    # The weighted sum of each query's values: mode="sum", per_sample_weights, include_last_offset=True.
    output = torch.embedding_bag(
        values, kv_indices.indices, kv_indices.offsets, False, 0, False, weights, True
    )[0]
    return output.view(heads, row_count, head_size).transpose(0, 1).flatten(1)
