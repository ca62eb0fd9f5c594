"""The interface that both twins implement. Token ids are [batch, length], padded on the right."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from nmtcore.inference.search_options import SearchOptions

if TYPE_CHECKING:
    from nmtcore.inference.jobs import Job, JobItem


class Trace(NamedTuple):
    """The outputs of one teacher-forced forward pass. Attention is [layers, batch, heads, queries, keys]."""

    logits: np.ndarray  # [batch, target, vocabulary]
    encoder_states: np.ndarray  # [batch, source, width]
    encoder_attention: np.ndarray
    decoder_attention: np.ndarray
    cross_attention: np.ndarray


class Engine(Protocol):
    workers: int  # the number of batches to run concurrently

    def batch_size(self, length: int, beams: int) -> int:
        """The number of sentences in a padded batch of `length` tokens, with `beams` rows for each."""

    def run(
        self, job: "Job", items: "Sequence[JobItem]", on_progress: Callable[[int], object] | None = None
    ) -> list[Any]:
        """The job's result for each item, in order. `on_progress` receives counts of newly finished items."""

    def search(
        self, source: np.ndarray, options: SearchOptions, terms: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ids [batch, n_best, length] and scores [batch, n_best], best first. An unused slot scores -inf.

        `terms` are lexical constraints, as padded target ids [batch, terms, length].
        """

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The log-probability of each target token, [batch, target]; 0 for padding."""

    def trace(self, source: np.ndarray, target: np.ndarray) -> Trace:
        """Run a teacher-forced forward pass, and return its logits, encoder states and attention."""


def pad_sequences(sentences: Sequence[Sequence[int]], pad_id: int) -> np.ndarray:
    ids = np.full((len(sentences), max(map(len, sentences))), pad_id, np.int64)
    for row, sentence in zip(ids, sentences, strict=True):
        row[: len(sentence)] = sentence
    return ids


def pad_terms(terms: Sequence[Sequence[Sequence[int]]], pad_id: int) -> np.ndarray:
    """Pad each sentence's list of term ids to [batch, terms, length]."""
    max_terms = max(map(len, terms))
    rows: list[Sequence[int]] = []
    for sentence_terms in terms:
        rows += [*sentence_terms, *[()] * (max_terms - len(sentence_terms))]
    return pad_sequences(rows, pad_id).reshape(len(terms), max_terms, -1)
