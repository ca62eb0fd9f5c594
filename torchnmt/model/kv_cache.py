"""The decoder's paged KV cache, for a batch of slots that each hold one sentence and its beams.

A token's keys and values are one entry of a table, and each sequence holds a list of entries. So reordering
beams copies only indices, and an entry is free again once no list holds it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# For batch invariance: softmax sums fewer than 16 values in a different order. A sparse matmul also needs a
# table that is as long as a list. TorchScript can read a constant only as a default argument.
MIN_KEY_COUNT = 16


def pad_to_length(x: Tensor, length: int, value: int) -> Tensor:
    """Extend the last dimension of `x` with `value`, if it is shorter than `length`."""
    return x if x.size(-1) >= length else F.pad(x, [0, length - x.size(-1)], value=float(value))


class PagedTable:
    """A growing table with a garbage-collecting allocator. Entry 0 pads the lists, and is never allocated."""

    def __init__(self, data: Tensor, sequence_count: int, min_key_count: int = MIN_KEY_COUNT) -> None:
        self.data = data  # [layers, parts, entries, ...]
        self.entry_count = 1  # Later entries are never touched, so the OS gives them no memory.
        self.entries = data.new_zeros([sequence_count, min_key_count], dtype=torch.long)
        self.free_entries = data.new_zeros([0], dtype=torch.long)

    def reserve(self, count: int, spare_count: int) -> None:
        """Ensure that `count` entries are free. Collections leave `spare_count` more, to be rare."""
        if self.free_entries.size(0) >= count:
            return
        is_free = self.data.new_ones([self.entry_count], dtype=torch.bool)
        is_free.index_fill_(0, self.entries.view(-1), False)[:1].fill_(False)
        free_entries = is_free.nonzero()[:, 0]
        entry_count = self.entry_count + max(0, count + spare_count - free_entries.size(0))
        if entry_count > self.data.size(2):
            shape = list(self.data.shape)
            shape[2] = max(2 * entry_count, self.entries.size(1))
            data = self.data.new_empty(shape)
            data[:, :, : self.entry_count] = self.data[:, :, : self.entry_count]
            self.data = data
        new_entries = torch.arange(self.entry_count, entry_count, device=free_entries.device)
        self.free_entries = torch.cat([free_entries, new_entries])
        self.entry_count = entry_count

    def allocate(self, count: int) -> Tensor:
        """Remove `count` reserved entries from the free list, and return them."""
        entries = self.free_entries[:count]
        self.free_entries = self.free_entries[count:]
        return entries

    def get_entries(self, sequences: Tensor, key_count: int, min_key_count: int = MIN_KEY_COUNT) -> Tensor:
        """The first `key_count` entries of `sequences`, or more: [sequences, keys]."""
        return self.entries[:, : max(key_count, min_key_count)].index_select(0, sequences)


class KVCache:
    def __init__(self, self_kv: PagedTable, cross_kv: PagedTable, max_cache_length: int) -> None:
        self.self_kv = self_kv  # a sequence for each beam of each slot, newest token first
        self.cross_kv = cross_kv  # a sequence for each slot, in the source's order
        self.max_cache_length = max_cache_length
        self.beam_size = self_kv.entries.size(0) // cross_kv.entries.size(0)

    def allocate_sources(
        self, slots: Tensor, is_token: Tensor, token_count: int, is_active: Tensor
    ) -> Tensor:
        """Give `slots` an entry for each of the `token_count` tokens of `is_token` [slots, source].

        The sources of all slots that are not `is_active` are freed first. Returns the new entries.
        """
        table = self.cross_kv
        table.entries = pad_to_length(table.entries, is_token.size(1), 0).mul_(is_active[:, None])
        table.reserve(token_count, 0)
        entries = is_token.long().masked_scatter_(is_token, table.allocate(token_count))
        table.entries[:, : entries.size(1)].index_copy_(0, slots, entries)
        return entries

    def reserve_step(self, row_count: int, length: int) -> None:
        """Ensure that a step can extend `row_count` sequences to `length` tokens."""
        self.self_kv.entries = pad_to_length(self.self_kv.entries, min(length, self.max_cache_length), 0)
        self.self_kv.reserve(row_count, 7 * row_count + 64)

    def append_entries(self, rows: Tensor) -> Tensor:
        """Give each sequence of `rows` a new entry, which it returns. The oldest one may leave the window."""
        table = self.self_kv
        new_entries = table.allocate(rows.size(0))
        window = table.entries[:, : self.max_cache_length]
        window.index_copy_(0, rows, torch.cat([new_entries[:, None], window[rows, :-1]], 1))
        return new_entries

    def reorder(self, parents: Tensor, is_live: Tensor) -> None:
        """Continue each beam from its parent in the same slot. Both arguments are [slots, beams]."""
        entries = self.self_kv.entries
        first_rows = torch.arange(0, entries.size(0), self.beam_size, device=entries.device)
        parent_rows = (first_rows[:, None] + parents).view(-1)
        self.self_kv.entries = entries.index_select(0, parent_rows).mul_(is_live.view(-1, 1))

    def drop_beams(self, slots: Tensor) -> None:
        self.self_kv.entries.view(self.cross_kv.entries.size(0), -1).index_fill_(0, slots, 0)
