"""Joining the translated sentences of a passage, with the source's whitespace between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmtcore.text.alignment import SpanAlignment
from nmtcore.text.sentence import Sentence
from nmtcore.text.words import UNSPACED_CHARACTER, Span, find_word_spans


class SentenceOutput(NamedTuple):
    """One decoded hypothesis for a Sentence, before its placeholders are restored."""

    text: str
    score: float = 0.0
    log_prob: float = 0.0
    truncated: bool = False
    has_unknown_token: bool = False  # The source has <unk>, or one in the output could not be restored.
    is_empty: bool = False  # The model's output was the empty string.
    weights: np.ndarray | None = None  # attention [target words, source words], if alignment was requested


def _find_aligned_spans(text: str, word_count: int) -> list[Span]:
    """A `word_count` of 1 means that all of `text` is aligned as one word."""
    return [(0, len(text))] if word_count == 1 else find_word_spans(text)


def join_outputs(
    passage: str, sentences: Sequence[Sentence], outputs: Sequence[SentenceOutput]
) -> tuple[str, list[SpanAlignment]]:
    """The translated passage, and an alignment for each output that has weights."""
    parts, alignments, length = [], [], 0
    for index, (sentence, output) in enumerate(zip(sentences, outputs, strict=True)):
        previous = sentences[index - 1] if index else None
        separator = passage[previous.end if previous else len(sentence.tag) : sentence.start]
        restored = sentence.restore_output(output.text)
        if sentence.tag and not previous:
            separator = separator.lstrip()
        elif previous and not separator and previous.fixed_translation is sentence.fixed_translation is None:
            # Insert a space if the source script has none between sentences and the target script does.
            is_source_unspaced = not passage[sentence.start - 1 : sentence.start + 1].isascii()
            if is_source_unspaced and not UNSPACED_CHARACTER.search(restored.text):
                separator = " "
        length += len(separator)
        if output.weights is not None:
            target_word_count, source_word_count = output.weights.shape
            source_spans = _find_aligned_spans(sentence.masked.text, source_word_count)
            target_spans = _find_aligned_spans(output.text, target_word_count)
            alignments.append(
                SpanAlignment(
                    sentence.masked.map_to_original(source_spans) + sentence.start,
                    restored.map_to_edited(target_spans) + length,
                    output.weights,
                )
            )
        parts += [separator, restored.text]
        length += len(restored.text)
    return "".join(parts) + passage[sentences[-1].end if sentences else 0 :], alignments
