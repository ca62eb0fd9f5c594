"""Vectorised corpus filtering. Sentences are compared by a 64-bit hash of their tokens."""

import enum
from typing import NamedTuple

import numpy as np

from jaxnmt.config.data_schema import DataConfig
from jaxnmt.data.text_store import TextStore
from jaxnmt.data.token_store import TokenSequences

_LENGTH_RATIO_SLACK = 2  # tokens; without it, most one-word sentences would fail data.max_ratio


class FilterStatus(enum.IntEnum):
    """Whether a pair is used, or why it is dropped. The names are the keys of `inspect --json`."""

    kept = 0
    held_out = 1
    empty = 2
    too_long = 3
    bad_ratio = 4
    duplicate = 5
    in_validation_or_test = 6

    @property
    def is_dropped(self) -> bool:
        return self > FilterStatus.held_out


class PairFeatures(NamedTuple):
    """Each field is [2, pairs]: sources, then targets."""

    lengths: np.ndarray
    hashes: np.ndarray


def _hash_uint64(values: np.ndarray) -> np.ndarray:
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        values = (values ^ (values >> 32)) * np.uint64(factor)
    return values ^ (values >> 32)


def hash_sentences(sentences: TokenSequences, prefix_length: int) -> np.ndarray:
    """Hash contiguous `sentences`, ignoring the first `prefix_length` tokens of each (a language tag)."""
    positions = sentences.get_positions() - prefix_length
    token_hashes = _hash_uint64((((positions + 1) << 32) + sentences.ids).view(np.uint64))
    return np.add.reduceat(token_hashes * (positions >= 0), sentences.starts)


def _mark_first_occurrences(hashes: np.ndarray) -> np.ndarray:
    """Return a mask of each value's first occurrence. Only the few repeated values need a stable sort."""
    order = hashes.argsort()
    sorted_hashes = hashes[order]
    equal_to_next = np.flatnonzero(sorted_hashes[1:] == sorted_hashes[:-1])
    repeated_indices = np.sort(order[np.union1d(equal_to_next, equal_to_next + 1)])
    is_first = np.ones(len(hashes), bool)
    is_first[repeated_indices] = False
    is_first[repeated_indices[np.unique(hashes[repeated_indices], return_index=True)[1]]] = True
    return is_first


def _mark_members(hashes: np.ndarray, hash_set: np.ndarray) -> np.ndarray:
    """`np.isin` for a small `hash_set`. A table of its low bits avoids sorting most of `hashes`."""
    table = np.zeros(1 << 22, bool)
    table[hash_set % len(table)] = True
    is_member = table[hashes % len(table)]
    is_member[is_member] = np.isin(hashes[is_member], hash_set)
    return is_member


def _select_held_out(
    texts: TextStore, statuses: np.ndarray, source_hashes: np.ndarray, max_count: int
) -> np.ndarray:
    """Select up to `max_count` pairs per direction and domain with no validation set, evenly by corpus."""
    training_groups = {(corpus.direction, corpus.general) for corpus in texts.training}
    validated_groups = {
        (corpus.direction, corpus.general) for corpus in texts.corpora if corpus.role == "valid"
    }
    held_out_indices: list[np.ndarray] = [np.empty(0, np.int64)]
    for group in training_groups - validated_groups:
        corpora = [corpus for corpus in texts.training if (corpus.direction, corpus.general) == group]
        quota = -(-max_count // len(corpora))
        for corpus in corpora:
            if corpus.general:
                # Take the last pairs: random ones would share documents with the training pairs.
                indices = np.array(range(texts.size)[corpus.pair_slice][::-1][: 100 * quota], np.int64)
            else:
                indices = texts.sample_indices(corpus, 100 * quota)
            indices = indices[statuses[indices] == FilterStatus.kept]
            indices = indices[_mark_first_occurrences(source_hashes[indices])]
            min_count = 1 if len(indices) > 1 else 0
            held_out_indices.append(indices[: min(quota, max(len(indices) // 10, min_count))])
    return np.concatenate(held_out_indices)


def filter_pairs(texts: TextStore, features: PairFeatures, config: DataConfig, hold_out: bool) -> np.ndarray:
    """Return each pair's FilterStatus, [pairs] uint8. The first filter that matches a pair sets it.

    Only `empty` and `too_long` apply to validation and test sets.
    """
    statuses = np.zeros(texts.size, np.uint8)
    source_hashes, target_hashes = features.hashes
    is_training = np.zeros(texts.size, bool)
    for corpus in texts.training:
        is_training[corpus.pair_slice] = True

    def drop_pairs(mask: np.ndarray, status: FilterStatus, pair_slice: slice = slice(None)) -> None:
        statuses[pair_slice][mask & (statuses[pair_slice] == FilterStatus.kept)] = status

    for side in texts.sides:
        drop_pairs(np.diff(side.starts) == 1, FilterStatus.empty)  # The line is only its newline.
    max_lengths, min_lengths = features.lengths.max(0), features.lengths.min(0)
    drop_pairs(max_lengths > config.max_length, FilterStatus.too_long)
    if config.max_ratio:
        has_bad_ratio = max_lengths > config.max_ratio * (min_lengths + _LENGTH_RATIO_SLACK)
        drop_pairs(is_training & has_bad_ratio, FilterStatus.bad_ratio)
    if config.drop_duplicates:
        for corpus in texts.training:
            pair_hashes = _hash_uint64(source_hashes[corpus.pair_slice]) + target_hashes[corpus.pair_slice]
            drop_pairs(~_mark_first_occurrences(pair_hashes), FilterStatus.duplicate, corpus.pair_slice)
    if hold_out:
        statuses[_select_held_out(texts, statuses, source_hashes, config.hold_out)] = FilterStatus.held_out
    # An evaluation source leaks with any translation, and as a target in a corpus of the opposite direction.
    evaluation_hashes = source_hashes[~is_training | (statuses == FilterStatus.held_out)]
    is_leak = _mark_members(source_hashes, evaluation_hashes) | _mark_members(
        target_hashes, evaluation_hashes
    )
    drop_pairs(is_training & is_leak, FilterStatus.in_validation_or_test)
    return statuses
