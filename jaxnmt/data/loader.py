"""An infinite stream of batches. Each is a function of the seed and a position, so resuming is exact."""

import concurrent.futures
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from jaxnmt.config.schema import Config
from jaxnmt.data.augmentation import Augmenter
from jaxnmt.data.mixing import CorpusSampler, compute_sampling_weights
from jaxnmt.data.packing import Batch, BatchPacker, BatchPlan
from jaxnmt.data.preparation import PreparedData
from jaxnmt.data.token_store import TokenSequences, TokenStore
from nmtcore.errors import UserError
from nmtcore.model.tokenizer import Tokenizer

# Appended to the seed, to give each window two independent random streams.
_SHUFFLE_STREAM = 1
_AUGMENTATION_STREAM = 2


class LoaderPosition(NamedTuple):
    """A position in the stream: the epoch, the window in that epoch, and the batch in that window."""

    epoch: int = 0
    window: int = 0
    batch: int = 0


class SoftLabels(NamedTuple):
    """The teacher's top-k predictions for each stored target token. Each field is [target_tokens, k]."""

    ids: np.ndarray
    logits: np.ndarray


def prefetch[Item](items: Iterator[Item], depth: int) -> Generator[Item]:
    """Yield from the infinite iterator `items`, computing `depth` items ahead on a background thread."""
    executor = concurrent.futures.ThreadPoolExecutor(1, "prefetch")
    try:
        futures = deque(executor.submit(next, items) for _ in range(depth))
        while True:
            futures.append(executor.submit(next, items))
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def _concatenate_sequences(sides: list[TokenSequences]) -> TokenSequences:
    ids = np.concatenate([side.gather_ids() for side in sides])
    lengths = np.concatenate([side.lengths for side in sides])
    return TokenSequences.from_lengths(ids, lengths)


def _concatenate_stores(stores: list[TokenStore]) -> TokenStore:
    return TokenStore(
        _concatenate_sequences([store.source for store in stores]),
        _concatenate_sequences([store.target for store in stores]),
    )


def _replace_pairs(pairs: TokenStore, replacements: TokenStore, mask: np.ndarray) -> TokenStore:
    """Take pair i from `replacements` where `mask[i]` is true, and otherwise from `pairs`."""
    return _concatenate_stores([pairs, replacements]).select(np.arange(len(pairs)) + len(pairs) * mask)


class DataLoader:
    """Samples, augments, shuffles and packs the training pairs, one window at a time."""

    def __init__(
        self,
        data: PreparedData,
        tokenizer: Tokenizer,
        config: Config,
        packer: BatchPacker,
        soft_labels: SoftLabels | None = None,
    ) -> None:
        self._data = data
        self._config = config
        self._packer = packer
        self._soft_labels = soft_labels
        self._seed = config.train.seed
        self._augmenter = Augmenter(config.augment, tokenizer, data.texts.directions)
        if config.augment.reversed_epochs and len(data.texts.directions) > 1:
            raise UserError("augment.reversed_epochs is for a model of one direction; set it to 0")
        pair_indices = [data.get_pair_indices(corpus) for corpus in data.texts.training]
        self.sampling_weights = compute_sampling_weights(
            data.texts.training, config.data, list(map(len, pair_indices))
        )
        self._sampler = CorpusSampler(pair_indices, self.sampling_weights, self._seed)

    def _augment_pairs(self, indices_by_corpus: list[np.ndarray], rng: np.random.Generator) -> TokenStore:
        stores = [
            self._augmenter(self._data.texts.get_pairs(indices), corpus.direction, rng)
            for corpus, indices in zip(self._data.texts.training, indices_by_corpus, strict=True)
        ]
        return _concatenate_stores(stores)

    def load_window(self, epoch: int, window: int) -> tuple[TokenStore, np.ndarray]:
        """Return the window's augmented pairs, and their indices in the prepared data."""
        indices_by_corpus = self._sampler.sample_window(epoch, window)
        rng = np.random.default_rng([self._seed, epoch, window, _AUGMENTATION_STREAM])
        pair_indices = np.concatenate(indices_by_corpus)
        pairs = self._data.tokens.select(pair_indices)
        if self._augmenter.is_active:
            augmented = self._augment_pairs(indices_by_corpus, rng)
            # Restore the original pair where the augmented one exceeds data.max_length.
            pairs = _replace_pairs(augmented, pairs, augmented.lengths > self._config.data.max_length)
        if epoch < self._config.augment.reversed_epochs:
            is_reversed = rng.permutation(len(pairs)) % 2
            pairs = _replace_pairs(pairs, TokenStore(pairs.target, pairs.source), is_reversed)
        return pairs, pair_indices

    def _build_batch(self, pairs: TokenStore, pair_indices: np.ndarray, plan: BatchPlan) -> Batch:
        """Pack the batch, and attach domain labels and soft labels if the loss needs them."""
        batch = self._packer.build_batch(pairs, plan)
        if not (self._config.adapt.adversarial or self._soft_labels):
            return batch
        batch_indices = self._packer.get_pair_indices(plan)
        pairs = pairs.select(batch_indices)
        pair_indices = pair_indices[batch_indices]
        if self._config.adapt.adversarial:
            is_general = np.zeros(len(pair_indices), bool)
            for corpus in self._data.texts.training:
                if corpus.general:
                    start, stop = corpus.pair_slice.start, corpus.pair_slice.stop
                    is_general |= (start <= pair_indices) & (pair_indices < stop)
            batch = batch._replace(is_general=batch.source.scatter(is_general.repeat(pairs.source.lengths)))
        if self._soft_labels:
            token_indices = self._data.tokens.target.select(pair_indices).get_token_indices()
            batch = batch._replace(
                teacher_ids=batch.target.scatter(self._soft_labels.ids[token_indices]),
                teacher_logits=batch.target.scatter(self._soft_labels.logits[token_indices]),
            )
        return batch

    def iterate_batches(self, start: LoaderPosition) -> Iterator[tuple[Batch, LoaderPosition]]:
        """Yield the batches from `start` on, each with the position of the next batch."""
        _, first_window, first_batch = start
        for epoch in itertools.count(start.epoch):
            for window in range(first_window, self._sampler.windows_per_epoch):
                rng = np.random.default_rng([self._seed, epoch, window, _SHUFFLE_STREAM])
                pairs, pair_indices = self.load_window(epoch, window)
                pair_order = rng.permutation(len(pairs))
                pairs = pairs.select(pair_order)
                pair_indices = pair_indices[pair_order]
                plans = self._packer.plan_batches(pairs)
                plan_order = rng.permutation(len(plans))
                for batch_index in range(first_batch, len(plans)):
                    batch = self._build_batch(pairs, pair_indices, plans[plan_order[batch_index]])
                    yield batch, LoaderPosition(epoch, window, batch_index + 1)
                first_batch = 0
            first_window = 0
