"""One input text: its passages and sentences, and the assembly of their outputs into a Translation."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from nmtcore.text.alignment import Alignment
from nmtcore.text.checks import check_output, sort_warnings
from nmtcore.text.html_reading import Passage
from nmtcore.text.html_writing import write_html
from nmtcore.text.passage import SentenceOutput, join_outputs
from nmtcore.text.sentence import Sentence

Format = Literal["text", "html", "raw"]


@dataclasses.dataclass(frozen=True)
class Translation:
    """The result of `Translator.translate` for one text.

    Attributes:
        text: The translation.
        score: log-probability / length ** length_penalty; for several sentences, their mean.
        truncated: Whether a sentence reached its maximum length before the model generated EOS.
        alternatives: The rest of the n-best list, best first.
        alignment: With `align=True`, one Alignment for each sentence.
        warnings: Codes of detected defects, which are keys of `checks.WARNING_MESSAGES`.
    """

    text: str
    score: float
    truncated: bool = False
    alternatives: tuple["Translation", ...] = ()
    alignment: tuple[Alignment, ...] = ()
    warnings: list[str] = dataclasses.field(default_factory=list, hash=False)


class Document:
    """A text as `parts`: a string is copied verbatim, and a Passage is split into sentences to translate."""

    def __init__(
        self, parts: Sequence[str | Passage], split_passage: Callable[[str], list[Sentence]], is_html: bool
    ) -> None:
        self._parts = [
            (part, split_passage(part.text) if isinstance(part, Passage) else []) for part in parts
        ]
        self._is_html = is_html
        self.sentences = [sentence for _, sentences in self._parts for sentence in sentences]

    def get_inline_tag_flags(self) -> list[bool]:
        """For each sentence, whether its passage has inline tags, whose projection needs an alignment."""
        return [
            isinstance(part, Passage) and bool(part.elements)
            for part, sentences in self._parts
            for _ in sentences
        ]

    def build_translation(self, n_best_lists: Sequence[Sequence[SentenceOutput]], align: bool) -> Translation:
        """Alternative n joins each sentence's output of rank n, or its best output if it has fewer."""
        translations = []
        for rank in range(max(map(len, n_best_lists), default=1)):
            outputs = [n_best[rank if rank < len(n_best) else 0] for n_best in n_best_lists]
            translations.append(self._assemble_outputs(outputs, align and rank == 0))
        best, *alternatives = translations
        alternatives.sort(key=lambda alternative: -alternative.score)
        return dataclasses.replace(best, alternatives=tuple(alternatives)) if alternatives else best

    def _assemble_outputs(self, outputs: list[SentenceOutput], align: bool) -> Translation:
        texts = []
        alignments: list[Alignment] = []
        offset = 0
        for part, sentences in self._parts:
            if isinstance(part, str):
                texts.append(part)
                continue
            text, span_alignments = join_outputs(
                part.text, sentences, outputs[offset : offset + len(sentences)]
            )
            offset += len(sentences)
            texts.append(write_html(part, text, span_alignments) if self._is_html else text)
            if align:
                alignments += [
                    alignment.resolve_words(part.text, text, part.markup) for alignment in span_alignments
                ]
        scores = [
            output.score
            for output, sentence in zip(outputs, self.sentences, strict=True)
            if sentence.fixed_translation is None
        ]
        warnings = sort_warnings(itertools.chain(*map(check_output, self.sentences, outputs)))
        return Translation(
            "".join(texts),
            sum(scores) / max(1, len(scores)),
            "truncated" in warnings,
            alignment=tuple(alignments),
            warnings=warnings,
        )
