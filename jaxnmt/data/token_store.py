"""Tokenised pairs in flat arrays, in memory or memory-mapped."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from nmtcore.model.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class TokenSequences:
    """A ragged array of token ids."""

    ids: np.ndarray  # [tokens], all sentences concatenated
    starts: np.ndarray  # [sentences], offsets into `ids`
    lengths: np.ndarray  # [sentences]

    @classmethod
    def from_lengths(cls, ids: np.ndarray, lengths: np.ndarray) -> "TokenSequences":
        return cls(ids, lengths.cumsum(dtype=np.int64) - lengths, lengths)

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int]]) -> "TokenSequences":
        lengths = np.fromiter(map(len, sequences), np.int32, len(sequences))
        return cls.from_lengths(np.fromiter(itertools.chain.from_iterable(sequences), np.int32), lengths)

    def select(self, indices: np.ndarray) -> "TokenSequences":
        return TokenSequences(self.ids, self.starts[indices], self.lengths[indices])

    def get_positions(self) -> np.ndarray:
        """Each token's position in its sentence, concatenated over the sentences."""
        return np.arange(self.lengths.sum()) - (self.lengths.cumsum() - self.lengths).repeat(self.lengths)

    def get_token_indices(self) -> np.ndarray:
        """Each token's index in `ids`, concatenated over the sentences."""
        return self.starts.repeat(self.lengths) + self.get_positions()

    def gather_ids(self) -> np.ndarray:
        """A copy of the selected sentences' ids, concatenated."""
        return self.ids[self.get_token_indices()]


@dataclasses.dataclass(frozen=True)
class TokenStore:
    source: TokenSequences
    target: TokenSequences

    def __len__(self) -> int:
        return len(self.source.lengths)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each pair's longer side, [pairs]."""
        return np.maximum(self.source.lengths, self.target.lengths)

    def select(self, indices: np.ndarray) -> "TokenStore":
        return TokenStore(self.source.select(indices), self.target.select(indices))


def encode_pairs(pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> TokenStore:
    return TokenStore(
        TokenSequences.from_lists(tokenizer.encode_source([source for source, _ in pairs])),
        TokenSequences.from_lists(tokenizer.encode_target([target for _, target in pairs])),
    )
