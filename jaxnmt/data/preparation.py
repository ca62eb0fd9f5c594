"""Trains the tokenizer, then tokenises and filters the stored text. Both results are cached on disk."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxnmt.config.data_schema import DataConfig
from jaxnmt.config.schema import Config
from jaxnmt.data.disk_cache import FILTER_STATUS_FILE, DiskCache, memory_map
from jaxnmt.data.filtering import FilterStatus, PairFeatures, filter_pairs, hash_sentences
from jaxnmt.data.mixing import compute_sampling_weights
from jaxnmt.data.text_store import CHUNK_PAIRS, SIDES, StoredCorpus, TextStore
from jaxnmt.data.token_store import TokenSequences, TokenStore
from nmtcore.errors import UserError
from nmtcore.languages import Direction
from nmtcore.model.tokenizer import SENTENCEPIECE_FILE, Tokenizer, TokenizerSpec
from nmtcore.model.tokenizer_training import train_tokenizer
from nmtcore.readers.pairs import Pair
from nmtcore.system.console import create_progress_bar, log_message

CLEANING_KEYS = {"hold_out", "max_length", "max_ratio", "drop_duplicates"}
# SentencePiece uses every core. A second thread overlaps with the time that the first spends in Python.
_THREAD_COUNT = 2
_MAX_PENDING_CHUNKS = 100  # Bounds the memory that is used when the disk is slower than tokenising.
_LOG_THRESHOLD_PAIRS = 500_000  # Larger corpora take long enough to need a log message.


def learn_tokenizer(texts: TextStore, config: Config, cache: DiskCache) -> Tokenizer:
    """Train a tokenizer, or load it from `cache`. Corpora are sampled with their training weights."""
    sampling_weights = compute_sampling_weights(texts.training, config.data)
    pair_counts = [
        min(int(weight * config.tokenizer.sample / 2) + 1, corpus.size)
        for weight, corpus in zip(sampling_weights, texts.training, strict=True)
    ]

    def iterate_sentences() -> Iterator[str]:
        for corpus, pair_count in zip(texts.training, pair_counts, strict=True):
            sampled_indices = np.sort(texts.sample_indices(corpus, pair_count))
            for indices in np.array_split(sampled_indices, pair_count // CHUNK_PAIRS + 1):
                yield from (text for pair in texts.get_pairs(indices) for text in pair)

    def write_entry(directory: Path) -> None:
        if sum(pair_counts) > _LOG_THRESHOLD_PAIRS:
            log_message(f"Learning the tokenizer from {sum(pair_counts):,} pairs")
        target_languages = list(dict.fromkeys(direction.target for direction in texts.directions))
        tagged_languages = target_languages if len(target_languages) > 1 else []
        tokenizer = train_tokenizer(iterate_sentences(), config.tokenizer.pieces, tagged_languages)
        (directory / SENTENCEPIECE_FILE).write_bytes(tokenizer.files[SENTENCEPIECE_FILE])

    cache_key = [texts.compute_checksum("train"), pair_counts, config.tokenizer.pieces]
    directory = cache.get_or_create("tokenizer", cache_key, write_entry)
    return Tokenizer(TokenizerSpec(), {SENTENCEPIECE_FILE: (directory / SENTENCEPIECE_FILE).read_bytes()})


def _write_token_ids(texts: TextStore, tokenizer: Tokenizer, directory: Path) -> PairFeatures:
    """Tokenise `texts` into source.ids and target.ids, and return the features that filtering needs."""
    features = PairFeatures(np.empty((2, texts.size), np.int32), np.empty((2, texts.size), np.uint64))

    def encode_chunk(corpus: StoredCorpus, start: int) -> list[np.ndarray]:
        stop = min(start + CHUNK_PAIRS, corpus.pair_slice.stop)
        tagged_tokenizer = tokenizer.for_target(corpus.direction.target)
        ids_by_side = []
        for side, encode in enumerate((tagged_tokenizer.encode_source, tagged_tokenizer.encode_target)):
            sentences = TokenSequences.from_lists(encode(texts.sides[side].read_range(start, stop)))
            prefix_length = len(tagged_tokenizer.tag_pieces) if side == 0 else 0
            features.lengths[side, start:stop] = sentences.lengths
            features.hashes[side, start:stop] = hash_sentences(sentences, prefix_length)
            ids_by_side.append(sentences.ids)
        return ids_by_side

    chunks = [
        (corpus, start)
        for corpus in texts.corpora
        for start in range(corpus.pair_slice.start, corpus.pair_slice.stop, CHUNK_PAIRS)
    ]
    with contextlib.ExitStack() as stack, create_progress_bar() as progress_bar:
        files = [stack.enter_context((directory / f"{side}.ids").open("wb")) for side in SIDES]
        executor = stack.enter_context(concurrent.futures.ThreadPoolExecutor(_THREAD_COUNT))
        task = progress_bar.add_task("tokenising", total=len(chunks))
        for pending_chunks in itertools.batched(chunks, _MAX_PENDING_CHUNKS):
            for ids_by_side in executor.map(encode_chunk, *zip(*pending_chunks, strict=True)):
                for file, ids in zip(files, ids_by_side, strict=True):
                    file.write(ids.data)
                progress_bar.advance(task)
    return features


@dataclasses.dataclass(frozen=True)
class PreparedData:
    """The text, tokens and FilterStatus of every pair, dropped ones included, by pair index."""

    texts: TextStore
    tokens: TokenStore
    statuses: np.ndarray  # [pairs]
    name: str  # of the cache entry; changes with the text, the tokenizer and the filter settings

    def get_pair_indices(self, corpus: StoredCorpus, status: FilterStatus = FilterStatus.kept) -> np.ndarray:
        return np.flatnonzero(self.statuses[corpus.pair_slice] == status) + corpus.pair_slice.start

    def count_statuses(self, corpora: list[StoredCorpus]) -> collections.Counter[FilterStatus]:
        counts = collections.Counter(dict.fromkeys(FilterStatus, 0))
        for corpus in corpora:
            for status in FilterStatus:
                counts[status] += int(np.count_nonzero(self.statuses[corpus.pair_slice] == status))
        return counts

    def describe_dropped(self, corpora: list[StoredCorpus]) -> str:
        """Return a summary such as "2 empty, 1 too long", or "none"."""
        descriptions = [
            f"{count:,} {status.name.replace('_', ' ')}"
            for status, count in self.count_statuses(corpora).items()
            if count and status.is_dropped
        ]
        return ", ".join(descriptions) or "none"

    def describe(self, sampling_weights: np.ndarray) -> str:
        """Return the corpus summary that is logged at the start of training."""
        training = self.texts.training
        training_count = self.count_statuses(training)[FilterStatus.kept]
        validation_count = sum(len(indices) for _, indices in self._get_validation_indices(general=False))
        lines = [
            f"Corpus: {', '.join(map(str, self.texts.directions))}; {training_count:,} training "
            f"and {validation_count:,} validation pairs; dropped: {self.describe_dropped(training)}"
        ]
        if len(training) > 1:
            for corpus, weight in zip(training, sampling_weights, strict=True):
                lines.append(
                    f"  {corpus.name}, {corpus.direction}: {len(self.get_pair_indices(corpus)):,} pairs, "
                    f"{weight:.1%} of the sampled pairs"
                )
        dropped = self.describe_dropped([corpus for corpus in self.texts.corpora if corpus.role == "valid"])
        if dropped != "none":
            lines.append(f"  dropped from validation: {dropped}")
        return "\n".join(lines)

    def _get_validation_indices(self, general: bool) -> list[tuple[StoredCorpus, np.ndarray]]:
        """The usable pairs of each validation set, and the held-out pairs of each training set."""
        status_by_role = {"valid": FilterStatus.kept, "train": FilterStatus.held_out}
        return [
            (corpus, self.get_pair_indices(corpus, status_by_role[corpus.role]))
            for corpus in self.texts.corpora
            if corpus.role != "test" and corpus.general == general
        ]

    def get_validation_pairs(self, general: bool = False) -> dict[Direction, list[Pair]]:
        """The in-domain validation pairs, or the `general` ones, for each direction that has any."""
        pairs: dict[Direction, list[Pair]] = {}
        for corpus, indices in self._get_validation_indices(general):
            if len(indices):
                pairs.setdefault(corpus.direction, []).extend(self.texts.get_pairs(indices))
        return pairs

    def require_pairs(self, config: DataConfig) -> None:
        """Raise a UserError if filtering emptied a corpus, or left a direction without validation pairs."""
        for corpus in self.texts.corpora:
            if corpus.role != "test" and not np.any(self.statuses[corpus.pair_slice] == FilterStatus.kept):
                raise UserError(
                    f"no pair of {corpus.name} is left; dropped: {self.describe_dropped([corpus])}. "
                    f"data.max_length is {config.max_length} tokens, and validation sentences are "
                    "removed from the training set"
                )
        validated_directions = {
            corpus.direction
            for corpus, indices in self._get_validation_indices(general=False)
            if len(indices)
        }
        if missing_directions := set(self.texts.directions) - validated_directions:
            raise UserError(
                f"one sentence is too few to hold out a validation set for {missing_directions.pop()}"
            )


def _map_sequences(directory: Path, side: str) -> TokenSequences:
    return TokenSequences(
        ids=memory_map(directory / f"{side}.ids", np.int32),
        starts=memory_map(directory / f"{side}.starts", np.int64),
        lengths=memory_map(directory / f"{side}.lengths", np.int32),
    )


def prepare_data(
    texts: TextStore, tokenizer: Tokenizer, config: DataConfig, cache: DiskCache, hold_out: bool = True
) -> PreparedData:
    """Tokenise and filter `texts`, or load the result from `cache`.

    With `hold_out`, a direction that has no validation set gets one from its training pairs.
    """

    def write_entry(directory: Path) -> None:
        if texts.size > _LOG_THRESHOLD_PAIRS:
            log_message(f"Tokenising and cleaning {texts.size:,} pairs")
        features = _write_token_ids(texts, tokenizer, directory)
        filter_pairs(texts, features, config, hold_out).tofile(directory / FILTER_STATUS_FILE)
        for side, lengths in zip(SIDES, features.lengths, strict=True):
            lengths.tofile(directory / f"{side}.lengths")
            (lengths.cumsum(dtype=np.int64) - lengths).tofile(directory / f"{side}.starts")

    cache_key = [
        [(corpus.role, corpus.direction, corpus.sha256, corpus.general) for corpus in texts.corpora],
        [hashlib.sha256(content).hexdigest() for content in tokenizer.files.values()],
        [
            tokenizer.spec.model_dump(include={"kind", "source_prefix"}),
            config.model_dump(include=CLEANING_KEYS),
            hold_out,
        ],
    ]
    directory = cache.get_or_create("tokens", cache_key, write_entry)
    tokens = TokenStore(_map_sequences(directory, "source"), _map_sequences(directory, "target"))
    return PreparedData(texts, tokens, memory_map(directory / FILTER_STATUS_FILE, np.uint8), directory.stem)
