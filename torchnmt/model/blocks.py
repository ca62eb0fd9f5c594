"""Block-wise attention: sequences are split into blocks, which are folded into the batch dimension."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class BlockLayout(NamedTuple):
    """A block of `size` queries attends to a span of (before + 1 + after) * size keys."""

    size: int
    before: int  # the number of preceding blocks in the span
    after: int  # the number of following blocks in the span


def split_key_blocks(x: Tensor, layout: BlockLayout) -> Tensor:
    """[batch, length, channels] to [batch * blocks, span, channels], zero-padded at both ends."""
    length = x.size(1)
    size, before, after = layout
    if length == size:
        return x
    padded = F.pad(x, [0, 0, before * size, after * size + -length % size])
    return padded.unfold(1, (before + 1 + after) * size, size).transpose(2, 3).flatten(0, 1)


def split_query_blocks(x: Tensor, layout: BlockLayout) -> Tensor:
    """[batch, length, channels] to [batch * blocks, size, channels]."""
    return split_key_blocks(x, BlockLayout(layout.size, 0, 0))


def merge_blocks(x: Tensor, batch_size: int, length: int) -> Tensor:
    """[batch * blocks, size, channels] to [batch, length, channels]."""
    return x.reshape(batch_size, -1, x.size(2))[:, :length]


def expand_block_weights(weights: Tensor, layout: BlockLayout, length: int) -> Tensor:
    """[batch * blocks, heads, size, span] to [batch, heads, length, length], for attention maps only."""
    _, heads, size, span = weights.shape
    block_count = -(-length // size)
    rows = weights.reshape(-1, block_count, heads, size, span).transpose(1, 2).flatten(2, 3)
    positions = torch.arange(length, device=weights.device)
    columns = positions - (positions[:, None] // size - layout.before) * size
    return rows[:, :, positions[:, None], columns.clamp(0, span - 1)] * ((columns >= 0) & (columns < span))
