"""Extract glossaries of source words and German nouns from reference translations, by co-occurrence."""

import collections
import itertools
import re

from nmtcore.readers.pairs import Pair

MIN_COOCCURRENCE_COUNT = 3
DICE_THRESHOLD = 0.15


def _find_candidate_words(pair: Pair) -> tuple[list[str], list[str]]:
    """Return the source words and the capitalised target words that occur once, after the first word."""
    source_counts, target_counts = (collections.Counter(re.findall(r"[\w'’-]+", text)[1:]) for text in pair)
    return (
        [word for word, count in source_counts.items() if count == 1 and len(word) > 2 and word.isalpha()],
        [word for word, count in target_counts.items() if count == 1 and word.istitle() and word.isalpha()],
    )


def extract_glossaries(pairs: list[Pair], corpus: list[Pair], max_terms: int = 2) -> list[dict[str, str]]:
    """Return a glossary for each pair: its rarest mutual best matches, by Dice coefficient in `corpus`."""
    source_counts = collections.Counter[str]()
    target_counts = collections.Counter[str]()
    cooccurrence_counts = collections.Counter[tuple[str, str]]()
    for source_words, target_words in map(_find_candidate_words, corpus):
        source_counts.update(source_words)
        target_counts.update(target_words)
        cooccurrence_counts.update(itertools.product(source_words, target_words))

    def compute_dice(source: str, target: str) -> float:
        count = cooccurrence_counts[source, target]
        if count < MIN_COOCCURRENCE_COUNT:
            return 0.0
        return 2 * count / (source_counts[source] + target_counts[target])

    glossaries = []
    for source_words, target_words in map(_find_candidate_words, pairs):
        matches = [
            (source, target)
            for source, target in itertools.product(source_words, target_words)
            if (score := compute_dice(source, target)) > DICE_THRESHOLD
            and all(compute_dice(other, target) < score for other in source_words if other != source)
            and all(compute_dice(source, other) < score for other in target_words if other != target)
        ]
        glossaries.append(dict(sorted(matches, key=lambda match: cooccurrence_counts[match])[:max_terms]))
    return glossaries
