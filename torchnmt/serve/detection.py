"""Language detection that is robust to proper names.

A character n-gram model scores "Meet Wolfgang Schneider in Gelsenkirchen" as German, because the names
have most of the n-grams. So each word is scored alone, its evidence is bounded, and a capitalised word
has a low weight. The constants were tuned on newstest2013.
"""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex
from py3langid import langid

from nmtcore.languages import canonicalize_language, get_base_language
from nmtcore.text.protection import find_placeholders, mask_spans

MAX_SCANNED_CHARACTERS, MAX_SAMPLED_WORDS = 20_000, 100
FIRST_WORD_WEIGHT, CAPITALIZED_WORD_WEIGHT = 0.3, 0.05  # An uncapitalised word has weight 1.
SMOOTHING = 0.06  # Probability mass spread over all languages, which bounds one word's evidence.
MIN_TEXT_ODDS, MIN_WORD_ODDS = 19, 7 / 3  # for one language against another: 95% and 70%
OPPOSING_VOTE_WEIGHT = 2
MAX_PARTICLE_LENGTH = 3  # of a lower-case word inside a name: Charles de Gaulle
MIN_UNCASED_VOTE_MARGIN = 5  # More words than a name is likely to have.

# In a script without spaces, up to three characters count as a word.
_WORD = regex.compile(
    r"(?:[\p{L}&&[\p{lb=ID}\p{lb=SA}]][\p{M}\p{lb=CJ}]*){1,3}"
    r"|\p{L}[[\p{L}\p{M}'’\-]--[\p{lb=ID}\p{lb=SA}]]{0,40}",
    regex.VERSION1,
)


class Detection(NamedTuple):
    confidence: float  # in percent, among the detector's languages
    language: str


@functools.cache
def _load_identifier() -> langid.LanguageIdentifier:
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)


def list_detectable_languages() -> list[str]:
    labels = [label for label in _load_identifier().labels if label != "zxx"]  # zxx: no language
    return list(dict.fromkeys(map(canonicalize_language, labels)))


def sample_words(text: str) -> list[str]:
    """Evenly spaced words, so that a greeting or a header does not determine the whole text's language."""
    text = text[:MAX_SCANNED_CHARACTERS]
    words = _WORD.findall(mask_spans(text, find_placeholders(text), " "))  # Tags and URLs have no language.
    return words[:: 1 + len(words) // MAX_SAMPLED_WORDS]


class LanguageDetector:
    def __init__(self, languages: Iterable[str]) -> None:
        self.languages = list(dict.fromkeys(languages))
        self._identifier = copy.copy(_load_identifier())
        labels_by_language: dict[str, str] = {}
        for label in self._identifier.labels:  # Of `zh` and `yue`, the label `zh` is first.
            labels_by_language.setdefault(get_base_language(label), label)
        # Variants such as pt-BR and pt-PT share a label, and so have the same confidence.
        self._labels = [labels_by_language.get(get_base_language(code)) for code in self.languages]
        self._is_detectable = np.array([label is not None for label in self._labels])
        self._identifier.set_languages(list(filter(None, self._labels)) or None)
        self._score_word = functools.lru_cache(1 << 14)(self._score_text)

    def _score_text(self, text: str) -> np.ndarray:
        """The probability of each of `languages`; 0 for one that the identifier does not have."""
        probabilities = dict(self._identifier.rank(f" {text.lower()} "))
        return np.array([probabilities.get(label, 0.0) for label in self._labels], np.float32)

    def rank_languages(self, words: Sequence[str]) -> list[Detection]:
        """All of `languages`, most probable first."""
        confidences = np.zeros(len(self.languages))
        if words and self._is_detectable.any():
            weights = np.array([CAPITALIZED_WORD_WEIGHT if word[0].isupper() else 1 for word in words], float)
            weights[0] = max(weights[0], FIRST_WORD_WEIGHT)
            probabilities = np.array([self._score_word(word) for word in words])
            scores = weights / weights.max() @ np.log(probabilities + SMOOTHING / len(self.languages))
            confidences = np.exp(scores - scores.max()) * self._is_detectable
            confidences *= 100 / sum(dict(zip(self._labels, confidences, strict=True)).values())
        order = np.argsort(-confidences, kind="stable")
        return [Detection(round(float(confidences[index]), 1), self.languages[index]) for index in order]

    def is_certain(self, words: Sequence[str], language: str, alternatives: Iterable[str]) -> bool:
        """Whether `words` are in `language`, and not merely its names in a text in one of `alternatives`."""
        index = self.languages.index(language)
        alternative_indices = list(map(self.languages.index, alternatives))
        if not words or not self._is_detectable[alternative_indices].all():
            return False
        text_probabilities = self._score_text(" ".join(words))
        if not (text_probabilities[index] > MIN_TEXT_ODDS * text_probabilities[alternative_indices]).all():
            return False
        probabilities = np.array([self._score_word(word) for word in words])
        language_probabilities = probabilities[:, [index]]
        alternative_probabilities = probabilities[:, alternative_indices]
        supports = language_probabilities > MIN_WORD_ODDS * alternative_probabilities  # [words, alternatives]
        opposes = alternative_probabilities > MIN_WORD_ODDS * language_probabilities
        return bool(_check_word_votes(words, supports, opposes).all())


def _check_word_votes(words: Sequence[str], supports: np.ndarray, opposes: np.ndarray) -> np.ndarray:
    """For each alternative language, whether it loses a vote among the words that are not names."""
    is_capitalized = np.array([word[0].isupper() for word in words])
    is_lowercase = np.array([word[0].islower() for word in words])
    if not (is_capitalized.any() and is_lowercase.any() and (is_capitalized | is_lowercase).all()):
        # Case does not mark the names, so any word may be one.
        margins = supports.sum(0) - OPPOSING_VOTE_WEIGHT * opposes.sum(0)
        return supports.all(0) | (margins >= MIN_UNCASED_VOTE_MARGIN)
    may_support, may_oppose = is_lowercase.copy(), is_lowercase.copy()
    is_short = np.array([len(word) <= MAX_PARTICLE_LENGTH for word in words])
    may_support[2:-1] &= ~(is_capitalized[1:-2] & is_short[2:-1] & is_capitalized[3:])
    may_oppose[0] = True
    return supports[may_support].sum(0) > OPPOSING_VOTE_WEIGHT * opposes[may_oppose].sum(0)
