"""Limits on the memory of translation calls, checked before the model runs."""

import dataclasses
from collections.abc import Iterable, Sequence

from nmtcore.errors import UserError
from nmtcore.model.tokenizer import Tokenizer
from nmtcore.text.sentence import Sentence


@dataclasses.dataclass(frozen=True)
class Limits:
    """A total counts each sentence once for each of its `n_best` translations."""

    total_sentences: int
    total_characters: int  # with the glossary's translations inserted
    total_tokens: int
    # Attention weights, estimated as each sentence's source tokens ** 2.
    tag_weights: int  # to project inline HTML tags, for each of `n_best`
    alignment_weights: int  # that `align` returns
    # For one "raw" text with `align`, as teacher forcing stores the attention of each layer and head.
    raw_aligned_tokens: int


def _count_inserted_characters(sentence: Sentence) -> int:
    """An upper bound on the characters that the glossary adds to `sentence`."""
    if sentence.fixed_translation is not None:
        return max(0, len(sentence.fixed_translation) - (sentence.end - sentence.start))
    masked_length = sum(len(placeholder.text) for placeholder in sentence.placeholders.values())
    restored_length = (
        len(sentence.masked.text) + masked_length + sum(len(term.text) for term in sentence.terms)
    )
    return max(0, restored_length - (sentence.end - sentence.start))


class Budget:
    """The totals of one request, which may make several calls to `Translator.translate`.

    Each `charge` method raises UserError as soon as a total exceeds its limit.
    """

    def __init__(self, limits: Limits, n_best: int) -> None:
        self.limits = limits
        self._n_best = n_best
        self._totals: dict[str, int] = {}

    def _add(self, unit: str, count: int, limit: int) -> None:
        self._totals[unit] = self._totals.get(unit, 0) + count
        if self._totals[unit] > limit:
            remedy = "send it in parts" + (", or ask for fewer alternatives" if self._n_best > 1 else "")
            raise UserError(f"the request needs more than {limit:,} {unit}; {remedy}")

    def charge_characters(self, count: int) -> None:
        unit = "output characters, glossary terms included"
        self._add(unit, count * self._n_best, self.limits.total_characters)

    def charge_sentences(self, sentences: Iterable[Sentence]) -> list[Sentence]:
        """Collect `sentences`. If they are lazy, splitting stops at the first one over a limit."""
        charged = []
        for sentence in sentences:
            self._add("output sentences", self._n_best, self.limits.total_sentences)
            if inserted_count := _count_inserted_characters(sentence):
                self.charge_characters(inserted_count)
            charged.append(sentence)
        return charged

    def charge_tokens(
        self, sentences: Sequence[Sentence], has_tags: Sequence[bool], tokenizer: Tokenizer, align: bool
    ) -> None:
        """Charge the hypotheses' tokens, and the attention weights for `align` and for inline tags."""
        if self._n_best == 1 and not align and not any(has_tags):
            return  # The character count bounds the tokens, so the common request is not tokenized twice.
        limits = self.limits
        for sentence, is_tagged in zip(sentences, has_tags, strict=True):
            if sentence.fixed_translation is not None:
                continue
            length = len(tokenizer.encode_source([sentence.get_model_input()])[0])
            self._add("output tokens", length * self._n_best, limits.total_tokens)
            if align:
                self._add("alignment weights", length**2, limits.alignment_weights)
            if is_tagged:
                self._add("attention weights for its HTML tags", length**2 * self._n_best, limits.tag_weights)
