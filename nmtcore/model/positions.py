"""Positional encodings and block layout, computed without a framework so that the twins agree exactly."""

import functools

import numpy as np

from nmtcore.model.config import Architecture


@functools.lru_cache(maxsize=4)
def compute_sinusoid_table(config: Architecture) -> np.ndarray:
    """Return the sinusoidal positional encodings: float32 [max_positions, width]."""
    wavelengths = 10_000 ** (np.arange(0, config.width, 2) / config.width)
    angles = np.arange(config.max_positions)[:, None] / wavelengths
    axis = 1 if config.positions == "sinusoidal_halves" else 2
    table = np.stack([np.sin(angles), np.cos(angles)], axis)
    return table.reshape(config.max_positions, config.width).astype(np.float32)


def compute_relative_buckets(config: Architecture, causal: bool) -> np.ndarray:
    """Return T5's bucket index for each key-minus-query offset: int [2 * relative_distance + 1].

    Offsets run from -relative_distance to +relative_distance. Each small distance has its own bucket, and
    larger ones share buckets that widen logarithmically.
    """
    offsets = np.arange(-config.relative_distance, config.relative_distance + 1)
    bucket_count = config.relative_buckets if causal else config.relative_buckets // 2  # per direction
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    max_exact = bucket_count // 2
    log_distances = np.log(np.maximum(distances, max_exact) / max_exact)
    log_fractions = log_distances / np.log(config.relative_distance / max_exact)
    # The epsilon keeps rounding errors from moving an exact bucket boundary.
    log_buckets = max_exact + (log_fractions * (bucket_count - max_exact) + 1e-9).astype(int)
    buckets = np.where(distances < max_exact, distances, np.minimum(log_buckets, bucket_count - 1))
    return buckets if causal else buckets + bucket_count * (offsets > 0)


def compute_block_layout(
    length: int, attention_kind: str, max_distance: int, causal: bool
) -> tuple[int, int, int]:
    """Return (block size, blocks before, blocks after) for blockwise self-attention over `length` tokens.

    A query block attends to itself and to that many neighbouring blocks. A sequence that fits in this span
    is a single block. TorchScript compiles this function.
    """
    if attention_kind == "linear":
        return min(length, 64), 0, 0
    block_size = max(16, (max_distance + 1) // 2)
    blocks_before = (max_distance + block_size - 1) // block_size
    blocks_after = 0 if causal else blocks_before
    if length <= (blocks_before + 1 + blocks_after) * block_size:
        return length, 0, 0
    return block_size, blocks_before, blocks_after
