"""Stable top-k: each row's `k` largest values and their indices. Ties go to the lower index, as in JAX."""

import torch
from torch import Tensor


def top_k_by_sorting(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For short rows."""
    sorted_values, indices = values.sort(stable=True, dim=-1, descending=True)
    return sorted_values[:, :k], indices[:, :k]


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For longer rows. `torch.topk` orders ties arbitrarily, so rows with a tie are sorted instead."""
    if not values.is_cpu:  # The test for ties would wait for the device.
        return top_k_by_sorting(values, k)
    top_values, indices = values.topk(min(k + 1, values.size(1)))
    has_tie = ((top_values[:, 1:] == top_values[:, :-1]) & (top_values[:, 1:] > -torch.inf)).any(1)
    if bool(has_tie.any()):
        indices[has_tie] = top_k_by_sorting(values[has_tie], top_values.size(1))[1]
    return top_values[:, :k], indices[:, :k]


def top_k_in_blocks(values: Tensor, k: int, block_size: int = 64) -> tuple[Tensor, Tensor]:
    """For vocabulary-sized rows. Searches only the `k` blocks with the largest maxima, and the remainder."""
    row_count, length = values.shape
    blocked_length = length - length % block_size
    if blocked_length < 4 * k * block_size:
        return top_k(values, k)
    block_maxima = values[:, :blocked_length].unflatten(1, [-1, block_size]).amax(2)
    top_blocks = top_k(block_maxima, k)[1].sort()[0]
    columns = top_blocks[:, :, None] * block_size + torch.arange(block_size, device=values.device)
    columns = columns.flatten(1)
    if blocked_length < length:
        remainder = torch.arange(blocked_length, length, device=values.device)
        columns = torch.cat([columns, remainder.expand(row_count, -1)], 1)
    top_values, indices = top_k(values.gather(1, columns), k)
    return top_values, columns.gather(1, indices)
