"""Block-wise attention: sequences are split into blocks, which are folded into the batch dimension."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class BlockLayout(NamedTuple):
    """A block of `size` queries attends to a span of (before + 1 + after) * size keys."""

    size: int
    before: int  # the number of preceding blocks in the span
    after: int  # the number of following blocks in the span


def split_key_blocks(x: Array, layout: BlockLayout) -> Array:
    """[batch, length, channels] to [batch * blocks, span, channels], zero-padded at both ends."""
    batch_size, length, channels = x.shape
    size, before, after = layout
    block_count = -(-length // size)
    padded = jnp.pad(x, [(0, 0), (before * size, (block_count + after) * size - length), (0, 0)])
    blocks = padded.reshape(batch_size, -1, size, channels)
    shifted_blocks = [blocks[:, shift : shift + block_count] for shift in range(before + 1 + after)]
    return jnp.concatenate(shifted_blocks, 2).reshape(batch_size * block_count, -1, channels)


def split_query_blocks(x: Array, layout: BlockLayout) -> Array:
    """[batch, length, channels] to [batch * blocks, size, channels]."""
    return split_key_blocks(x, BlockLayout(layout.size, 0, 0))


def expand_block_weights(weights: Array, layout: BlockLayout, length: int) -> Array:
    """[batch * blocks, heads, size, span] to [batch, heads, length, length], for attention maps only."""
    _, heads, size, span = weights.shape
    block_count = -(-length // size)
    rows = weights.reshape(-1, block_count, heads, size, span).swapaxes(1, 2)
    rows = rows.reshape(-1, heads, block_count * size, span)
    positions = jnp.arange(length)
    columns = positions - (positions[:, None] // size - layout.before) * size
    return rows[:, :, positions[:, None], columns.clip(0, span - 1)] * ((columns >= 0) & (columns < span))
