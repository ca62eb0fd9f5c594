"""Data augmentation of training pairs, deterministic for a given seed."""

import random
import re
from collections.abc import Sequence

import numpy as np

from jaxnmt.config.data_schema import AugmentConfig
from jaxnmt.data.token_store import TokenSequences, TokenStore, encode_pairs
from jaxnmt.data.wordnet import read_synonyms
from nmtcore.errors import UserError
from nmtcore.languages import Direction, match_languages
from nmtcore.model.tokenizer import Tokenizer
from nmtcore.readers.pairs import Pair

# A lower-case word, and its indefinite article if it has one.
_WORD_PATTERN = re.compile(r"(?:\b([Aa]n?) )?(?<![\w'’/.@-])([a-z]{3,})(?![\w'’/@-])")


def split_pieces(
    sentences: TokenSequences, merges: np.ndarray, rate: float, rng: np.random.Generator
) -> TokenSequences:
    """Undo each piece's BPE merge with probability `rate`, recursively.

    `merges` is [vocabulary_size, 2]: the left and right ids of each piece, or -1 if it is not a merge.
    SentencePiece's own sampling is not reproducible, because it salts its seed in each process.
    """
    ids = sentences.gather_ids()
    sentence_indices = np.arange(len(sentences.lengths)).repeat(sentences.lengths)
    candidate_indices = np.arange(len(ids))
    while True:
        is_sampled = rng.random(len(candidate_indices)) < rate
        split_indices = candidate_indices[is_sampled & (merges[ids[candidate_indices], 0] >= 0)]
        if not len(split_indices):
            break
        left_ids, right_ids = merges[ids[split_indices]].T
        ids[split_indices] = right_ids
        ids = np.insert(ids, split_indices, left_ids)
        sentence_indices = np.insert(sentence_indices, split_indices, sentence_indices[split_indices])
        # Each insertion shifts the later tokens by one. Both new pieces may be split again.
        left_indices = split_indices + np.arange(len(split_indices))
        candidate_indices = (left_indices[:, None] + [0, 1]).ravel()
    return TokenSequences.from_lengths(ids, np.bincount(sentence_indices, minlength=len(sentences.lengths)))


class Augmenter:
    """Applies the `augment` section to pairs of text, and tokenises them."""

    def __init__(self, config: AugmentConfig, tokenizer: Tokenizer, directions: Sequence[Direction]) -> None:
        self.config = config
        self._tokenizer = tokenizer
        self.is_active = any((config.word_dropout, config.synonyms, config.subword_sampling, config.casing))
        if config.subword_sampling and tokenizer.spec.kind != "sentencepiece":
            raise UserError("augment.subword_sampling needs BPE merges, which an imported tokenizer lacks")
        self._merges = (
            np.array([merge or (-1, -1) for merge in tokenizer.get_bpe_merges()])
            if config.subword_sampling
            else None
        )
        if config.synonyms and not any(match_languages("en", direction) for direction in directions):
            raise UserError("augment.synonyms replaces English words, and no side of the corpus is English")
        self._synonyms = read_synonyms(config.wordnet) if config.synonyms else {}

    def __call__(self, pairs: list[Pair], direction: Direction, rng: np.random.Generator) -> TokenStore:
        # random.Random is faster than NumPy for one value at a time.
        augmented_pairs = self._augment_text(pairs, direction, random.Random(rng.bytes(16)))
        store = encode_pairs(augmented_pairs, self._tokenizer.for_target(direction.target))
        if self._merges is None:
            return store
        rate = self.config.subword_sampling
        return TokenStore(
            *(split_pieces(side, self._merges, rate, rng) for side in (store.source, store.target))
        )

    def _augment_text(self, pairs: list[Pair], direction: Direction, rng: random.Random) -> list[Pair]:
        sides = [[pair[side] for pair in pairs] for side in (0, 1)]
        for side, language in enumerate(direction):
            if self.config.synonyms and match_languages("en", [language]):
                sides[side] = [self._replace_synonyms(text, rng) for text in sides[side]]
        if self.config.word_dropout:
            sides[0] = [self._drop_words(text, rng) for text in sides[0]]
        return [self._change_case(source, target, rng) for source, target in zip(*sides, strict=True)]

    def _replace_synonyms(self, text: str, rng: random.Random) -> str:
        def replace_word(match: re.Match[str]) -> str:
            article, word = match.groups()
            if word not in self._synonyms or rng.random() >= self.config.synonyms:
                return match[0]
            word = rng.choice(self._synonyms[word])
            if not article:
                return word
            return f"{article[0]}n {word}" if word[0] in "aeiou" else f"{article[0]} {word}"

        return _WORD_PATTERN.sub(replace_word, text)

    def _drop_words(self, text: str, rng: random.Random) -> str:
        remaining_words = [word for word in text.split(" ") if rng.random() >= self.config.word_dropout]
        return " ".join(remaining_words) or text

    def _change_case(self, source: str, target: str, rng: random.Random) -> Pair:
        """Convert `source` to upper, lower or title case. Only upper case is applied to `target` too."""
        if rng.random() >= self.config.casing:
            return source, target
        title_case_source = " ".join(word[:1].upper() + word[1:] for word in source.split(" "))
        has_cased_letters = source.isupper() or source != source.upper()
        uppercase_pair = (source.upper(), target.upper() if has_cased_letters else target)
        return rng.choice([uppercase_pair, (source.lower(), target), (title_case_source, target)])
