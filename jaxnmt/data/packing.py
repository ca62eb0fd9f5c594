"""Sequence packing: batches with a fixed token budget, and several pairs in each row.

A pair's bucket is the smallest row length that holds it. All rows of a batch have one bucket's length, and
shorter pairs fill the remaining space. This gives little padding, and one compiled shape per bucket.
"""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from jaxnmt.data.token_store import TokenSequences, TokenStore

MIN_BUCKET_LENGTH = 64
_EXTRA_SKIPPED_PAIRS = 12  # A bucket is scanned until this many pairs, plus one per row, have failed to fit.


class PackedSequences(NamedTuple):
    """Each field is [rows, length]."""

    ids: np.ndarray
    segments: np.ndarray  # the 1-based index of the token's sentence in its row; 0 is padding
    positions: np.ndarray  # the token's position in its sentence

    def scatter(self, values: np.ndarray) -> np.ndarray:
        """Scatter per-token `values` [tokens, ...] into [rows, length, ...], with zeros at padding."""
        packed = np.zeros((*self.ids.shape, *values.shape[1:]), values.dtype)
        packed[self.segments > 0] = values
        return packed


class Batch(NamedTuple):
    source: PackedSequences
    target: PackedSequences
    is_general: np.ndarray | None = None  # [rows, length], the domain label of each source token
    # The teacher's top-k predictions at each target position, [rows, length, k].
    teacher_ids: np.ndarray | None = None
    teacher_logits: np.ndarray | None = None

    @property
    def sides(self) -> tuple[PackedSequences, PackedSequences]:
        return self.source, self.target


class BatchPlan(NamedTuple):
    row_length: int
    rows: list[list[int]]  # the pair indices of each row


@dataclasses.dataclass(frozen=True)
class BatchPacker:
    """Assigns pairs to batches and rows, and builds this host's part of each batch."""

    pad_id: int
    batch_tokens: int  # per micro-batch and side, padding included
    micro_batch_count: int = 1
    # Plans do not depend on these three, so a run takes the same steps on any number of devices.
    device_count: int = 1  # over all hosts
    host_count: int = 1
    host_index: int = 0

    def plan_batches(self, pairs: TokenStore) -> list[BatchPlan]:
        """Assign each of `pairs` to exactly one batch, approximately preserving their order."""
        min_length = min(MIN_BUCKET_LENGTH, max(8, self.batch_tokens))
        bucket_lengths = min_length * 2 ** np.ceil(np.log2(pairs.lengths / min_length)).clip(0).astype(int)
        entries = np.stack([np.arange(len(pairs)), pairs.source.lengths, pairs.target.lengths], 1)
        buckets = {
            int(length): collections.deque(entries[bucket_lengths == length].tolist())
            for length in np.unique(bucket_lengths)[::-1]
        }
        plans = []
        for row_length, bucket in buckets.items():
            while bucket:
                plans.append(self._fill_batch(row_length, list(buckets.values())))
        return plans

    def _fill_batch(self, row_length: int, buckets: list[collections.deque[list[int]]]) -> BatchPlan:
        """First-fit packing: pop pairs from `buckets`, longest first, into a row where both sides fit."""
        row_count = max(1, self.batch_tokens // row_length) * self.micro_batch_count
        rows: list[list[int]] = [[] for _ in range(row_count)]
        source_capacity = np.full(row_count, row_length)
        target_capacity = np.full(row_count, row_length)
        for bucket in buckets:
            skipped_entries: list[list[int]] = []
            while bucket and len(skipped_entries) < _EXTRA_SKIPPED_PAIRS + row_count:
                entry = bucket.popleft()
                pair_index, source_length, target_length = entry
                has_capacity = (source_capacity >= source_length) & (target_capacity >= target_length)
                row_index = has_capacity.argmax()
                if has_capacity[row_index]:
                    rows[row_index].append(pair_index)
                    source_capacity[row_index] -= source_length
                    target_capacity[row_index] -= target_length
                else:
                    skipped_entries.append(entry)
            bucket.extendleft(reversed(skipped_entries))
        return BatchPlan(row_length, rows)

    def _get_local_rows(self, plan: BatchPlan) -> list[list[int]]:
        """This host's rows of each micro-batch, padded with empty rows to an equal count per device."""
        rows_per_micro_batch = len(plan.rows) // self.micro_batch_count
        rows_per_device = -(-rows_per_micro_batch // self.device_count)
        rows_per_host = rows_per_device * self.device_count // self.host_count
        host_offset = self.host_index * rows_per_host
        local_rows = []
        for start in range(0, len(plan.rows), rows_per_micro_batch):
            rows = plan.rows[start : start + rows_per_micro_batch][host_offset : host_offset + rows_per_host]
            local_rows += rows + [[]] * (rows_per_host - len(rows))
        return local_rows

    def get_pair_indices(self, plan: BatchPlan) -> np.ndarray:
        """The indices of the pairs that `build_batch` packs, in row-major order."""
        return np.array([pair_index for row in self._get_local_rows(plan) for pair_index in row], np.int64)

    def build_batch(self, pairs: TokenStore, plan: BatchPlan) -> Batch:
        local_plan = BatchPlan(plan.row_length, self._get_local_rows(plan))
        return Batch(self._pack_side(pairs.source, local_plan), self._pack_side(pairs.target, local_plan))

    def _pack_side(self, sentences: TokenSequences, plan: BatchPlan) -> PackedSequences:
        assignments = [
            (row_index, segment_id, pair_index)
            for row_index, row in enumerate(plan.rows)
            for segment_id, pair_index in enumerate(row, 1)
        ]
        row_indices, segment_ids, pair_indices = np.array(assignments, np.int64).reshape(-1, 3).T
        sentences = sentences.select(pair_indices)
        tokens_per_row = np.bincount(row_indices, weights=sentences.lengths, minlength=len(plan.rows))
        is_token = np.arange(plan.row_length) < tokens_per_row[:, None]
        ids, segments, positions = np.zeros((3, *is_token.shape), np.int32)
        ids[:] = self.pad_id
        ids[is_token] = sentences.gather_ids()
        segments[is_token] = segment_ids.repeat(sentences.lengths)
        positions[is_token] = sentences.get_positions()
        return PackedSequences(ids, segments, positions)

    def pack_all(self, pairs: TokenStore) -> list[Batch]:
        return [self.build_batch(pairs, plan) for plan in self.plan_batches(pairs)]
