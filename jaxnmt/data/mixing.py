"""Weighted sampling from several corpora. An epoch has as many pairs as all corpora together."""

from collections.abc import Sequence

import numpy as np

from jaxnmt.config.data_schema import DataConfig
from jaxnmt.data.text_store import StoredCorpus

WINDOW_PAIRS = 100_000  # An epoch is split into windows, whose pairs are augmented and packed together.


def compute_sampling_weights(
    corpora: Sequence[StoredCorpus], config: DataConfig, sizes: Sequence[int] | None = None
) -> np.ndarray:
    """Return each corpus's sampling probability. `sizes` replaces the pair counts from before filtering."""
    pair_counts = np.array(sizes or [corpus.size for corpus in corpora], float)
    weights = np.array([corpus.weight or 0 for corpus in corpora])
    if not weights.any():
        weights = (pair_counts / pair_counts.max()) ** (1 / config.temperature)
    is_general = np.array([corpus.general for corpus in corpora])
    if is_general.any():
        weights[~is_general] = weights[~is_general] / weights[~is_general].sum() * (1 - config.general_share)
        weights[is_general] = pair_counts[is_general] / pair_counts[is_general].sum() * config.general_share
    return weights / weights.sum()


class CorpusSampler:
    """Reads each corpus in repeated shuffled passes, at a rate proportional to its sampling weight."""

    def __init__(self, pair_indices: Sequence[np.ndarray], sampling_weights: np.ndarray, seed: int) -> None:
        """`pair_indices` and `sampling_weights` have one entry per corpus."""
        pair_count = sum(map(len, pair_indices))
        self.windows_per_epoch = -(-pair_count // WINDOW_PAIRS)
        self._pair_indices = pair_indices
        self._seed = seed
        self._pairs_per_epoch = [max(1, round(weight * pair_count)) for weight in sampling_weights]
        self._cached_passes: dict[int, tuple[int, np.ndarray]] = {}  # corpus index: (pass index, order)

    def _get_shuffled_indices(self, corpus_index: int, pass_index: int) -> np.ndarray:
        if corpus_index not in self._cached_passes or self._cached_passes[corpus_index][0] != pass_index:
            rng = np.random.default_rng([self._seed, pass_index, corpus_index])
            self._cached_passes[corpus_index] = pass_index, rng.permutation(self._pair_indices[corpus_index])
        return self._cached_passes[corpus_index][1]

    def sample_window(self, epoch: int, window: int) -> list[np.ndarray]:
        """Return the window's pair indices, one array per corpus."""
        global_window = epoch * self.windows_per_epoch + window
        sampled_indices = []
        for corpus_index, pairs_per_epoch in enumerate(self._pairs_per_epoch):
            # `start` and `stop` are offsets into the concatenation of all passes over this corpus.
            start = pairs_per_epoch * global_window // self.windows_per_epoch
            stop = pairs_per_epoch * (global_window + 1) // self.windows_per_epoch
            size = len(self._pair_indices[corpus_index])
            chunks = [self._pair_indices[corpus_index][:0]]  # Sets the dtype of an empty result.
            for pass_index in range(start // size, stop // size + 1):
                pass_start = pass_index * size
                if pass_start < stop:
                    order = self._get_shuffled_indices(corpus_index, pass_index)
                    chunks.append(order[max(start - pass_start, 0) : stop - pass_start])
            sampled_indices.append(np.concatenate(chunks))
        return sampled_indices
