"""The attention weights of one sentence pair, and the word alignment that they imply."""

import dataclasses
from typing import NamedTuple

import numpy as np

from nmtcore.model.tokenizer import WORD_START

MAX_TOKENS = 512  # The maps' size is quadratic in the length.


class Link(NamedTuple):
    source: int  # an index into `source_words`
    target: int  # an index into `target_words`


def select_alignment_layer(layer_count: int) -> int:
    """The penultimate decoder layer usually aligns best, unless it is the first layer."""
    return layer_count - 2 if layer_count > 2 else layer_count - 1


def group_words(tokens: list[str], prefix_length: int) -> list[list[int]]:
    """The token indices of each word, ignoring the first `prefix_length` tokens."""
    words: list[list[int]] = []
    for index in range(prefix_length, len(tokens)):
        if not words or tokens[index].startswith(WORD_START):
            words.append([])
        words[-1].append(index)
    return words


@dataclasses.dataclass(frozen=True)
class AttentionMaps:
    """The result of `Translator.attention`. Target query i is the decoding step that predicts token i.

    Attributes:
        translation: The target text.
        source_tokens, target_tokens: The subword tokens, including any prefix and EOS.
        encoder: Self-attention [layers, heads, source tokens, source tokens].
        decoder: Self-attention [layers, heads, target tokens, target tokens]. Key 0 is the decoder's start
            token, and key i is target token i - 1.
        cross: Cross attention [layers, heads, target tokens, source tokens].
        source_words, target_words: The whitespace-separated words.
        source_word_tokens, target_word_tokens: The token indices of each word. A task prefix, a language
            tag and EOS belong to no word.
    """

    translation: str
    source_tokens: list[str]
    target_tokens: list[str]
    encoder: np.ndarray
    decoder: np.ndarray
    cross: np.ndarray
    source_words: list[str]
    target_words: list[str]
    source_word_tokens: list[list[int]]
    target_word_tokens: list[list[int]]

    def alignment(self, layer: int | None = None) -> list[Link]:
        """Link each target word to the source word with the most cross attention, averaged over heads.

        `layer` is a decoder layer's index. The default is the penultimate layer, or the last of one or two.
        """
        weights = self.cross[select_alignment_layer(len(self.cross)) if layer is None else layer].mean(0)
        return [
            Link(
                int(np.argmax([weights[rows][:, columns].sum() for columns in self.source_word_tokens])),
                target,
            )
            for target, rows in enumerate(self.target_word_tokens)
        ]
