"""Tensor functions that the model and the search share."""

import torch
from torch import Tensor


def gather_batched(values: Tensor, indices: Tensor) -> Tensor:
    """Index `values` [batch, n, ...] with `indices` [batch, k], giving [batch, k, ...]."""
    return values[torch.arange(values.size(0), device=values.device)[:, None], indices]


def hash_uint32(x: Tensor) -> Tensor:
    """The JAX twin's 32-bit integer hash, computed in int64."""
    x = x & 0xFFFFFFFF
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)
