"""Word alignment between a source sentence and its translation, from the model's cross attention."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nmtcore.text.words import Span, find_word_spans


class Alignment(NamedTuple):
    """The word alignment of one sentence and its translation. A punctuation mark counts as a word."""

    source_words: list[str]
    target_words: list[str]
    weights: list[list[float]]  # [target words, source words]; each row sums to 1

    @property
    def links(self) -> list[int]:
        """For each target word, the index of the source word with the highest weight."""
        return [row.index(max(row)) for row in self.weights]


class SpanAlignment(NamedTuple):
    """An Alignment whose words are (start, end) offsets in a passage and in its translation."""

    source: np.ndarray  # [source words, 2]
    target: np.ndarray  # [target words, 2]
    weights: np.ndarray  # [target words, source words]

    def resolve_words(self, source: str, target: str, markup: Mapping[int, str]) -> Alignment:
        """Slice the words out of `source` and `target`, and expand sentinel characters to `markup`."""
        source_words, target_words = (
            [text[start:end].translate(markup) for start, end in spans]
            for text, spans in ((source, self.source), (target, self.target))
        )
        return Alignment(source_words, target_words, self.weights.tolist())


def _compute_overlap(text: str, word_spans: list[Span], tokens: Sequence[str]) -> np.ndarray:
    """[words, tokens]: 1 on overlap. A token not found in `text` starts where the previous one ended."""
    spans, cursor = [], 0
    for token in tokens:
        while text[cursor : cursor + 1].isspace():
            cursor += 1
        match_start = text.find(token, cursor, cursor + len(token) + 4)
        start, cursor = (match_start, match_start + len(token)) if match_start >= 0 else (cursor, cursor)
        spans.append((start, max(cursor, start + 1)))
    word_span, token_span = np.reshape(word_spans, (-1, 1, 2)), np.reshape(spans, (1, -1, 2))
    return ((word_span[..., 0] < token_span[..., 1]) & (token_span[..., 0] < word_span[..., 1])).astype(float)


def compute_word_weights(
    attention: np.ndarray,
    source: str,
    source_tokens: Sequence[str],
    target: str,
    target_tokens: Sequence[str],
) -> np.ndarray:
    """Pool `attention` [target tokens, source tokens] to [target words, source words]; rows sum to 1."""
    source_overlap = _compute_overlap(source, find_word_spans(source), source_tokens)
    source_overlap /= np.maximum(source_overlap.sum(0), 1)
    target_overlap = _compute_overlap(target, find_word_spans(target), target_tokens)
    weights = target_overlap @ attention @ source_overlap.T + 1e-9
    return weights / weights.sum(1, keepdims=True)
