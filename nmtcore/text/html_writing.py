"""Writing a translated passage as HTML, with its inline tags projected through the word alignment."""

import bisect
import html
import math

import numpy as np

from nmtcore.text.alignment import SpanAlignment
from nmtcore.text.html_reading import Element, Passage


class _TagProjector:
    """Assigns each inline element a range of target words. Word indices run across the whole passage."""

    def __init__(self, alignments: list[SpanAlignment]) -> None:
        self._alignments = [alignment for alignment in alignments if alignment.weights.size]
        self._source_ends = [int(alignment.source[-1, 1]) for alignment in self._alignments]
        word_counts = [len(alignment.target) for alignment in self._alignments]
        self._first_word_indices = np.cumsum([0, *word_counts]).tolist()
        self.word_spans = [span for alignment in self._alignments for span in alignment.target.tolist()]
        self._max_weights: dict[int, list[float]] = {}  # of each target word, by alignment index

    def _score_words(self, element: Element) -> dict[int, float]:
        """By target word index: its maximum attention weight inside `element` minus the maximum outside."""
        scores: dict[int, float] = {}
        for index in range(bisect.bisect(self._source_ends, element.start), len(self._alignments)):
            source_spans, _, weights = self._alignments[index]
            if element.start <= source_spans[0, 0] < source_spans[0, 1] <= source_spans[-1, 1] < element.end:
                # Cached, because each of many nested elements may contain the whole sentence.
                if index not in self._max_weights:
                    self._max_weights[index] = weights.max(1).tolist()
                scores.update(enumerate(self._max_weights[index], self._first_word_indices[index]))
                continue
            is_inside = (source_spans[:, 0] < element.end) & (element.start < source_spans[:, 1])
            if not is_inside.any():
                break
            margins = weights[:, is_inside].max(1) - weights[:, ~is_inside].max(1, initial=0)
            scores.update(enumerate(margins.tolist(), self._first_word_indices[index]))
        return scores

    def _find_best_range(self, element: Element, parent_range: range, is_assigned: bytearray) -> range:
        """The maximum-sum range of unassigned words (Kadane's algorithm); empty only if there is none."""
        best_range, best_total = range(0), -math.inf
        start, total = 0, -math.inf
        for index, score in self._score_words(element).items():
            if index not in parent_range or is_assigned[index - parent_range.start]:
                total = -math.inf
                continue
            start, total = (start, total + score) if total > 0 else (index, score)
            if total > best_total:
                best_range, best_total = range(start, index + 1), total
        return best_range

    def project_tags(
        self, elements: list[Element], parent_range: range, parent_end: int
    ) -> list[tuple[int, str]]:
        """(offset, tag) pairs in document order. An element with no word is left empty at `parent_end`."""
        tags_by_element = []
        is_assigned = bytearray(len(parent_range))  # A set would take megabytes at each level of nesting.
        # Shortest first, so that a long element cannot take the only word of a short one.
        for element in sorted(elements, key=lambda element: element.end - element.start):
            word_range = self._find_best_range(element, parent_range, is_assigned)
            for index in word_range:
                is_assigned[index - parent_range.start] = True
            start = self.word_spans[word_range[0]][0] if word_range else parent_end
            end = self.word_spans[word_range[-1]][1] if word_range else parent_end
            child_tags = self.project_tags(element.children, word_range, end)
            tags_by_element.append([(start, element.start_tag), *child_tags, (end, element.end_tag)])
        tags_by_element.sort(key=lambda tags: (tags[0][0], tags[-1][0]))
        return [tag for tags in tags_by_element for tag in tags]


def write_html(passage: Passage, translation: str, alignments: list[SpanAlignment]) -> str:
    """Escape `translation`, insert the inline tags of `passage`, and expand its sentinels to markup."""
    projector = _TagProjector(alignments)
    tags = projector.project_tags(passage.elements, range(len(projector.word_spans)), len(translation))
    parts = []
    cursor = 0
    for offset, tag in [*tags, (len(translation), "")]:
        parts += [html.escape(translation[cursor:offset], quote=False).translate(passage.markup), tag]
        cursor = offset
    return "".join(parts)
