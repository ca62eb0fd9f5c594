"""The SentencePiece tokenizer of trained models and imported T5 models."""

import collections
import copy
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import sentencepiece

from nmtcore.errors import UserError
from nmtcore.languages import canonicalize_language
from nmtcore.model.config import Vocabulary
from nmtcore.settings import Settings

SENTENCEPIECE_FILE = "tokenizer.model"
WORD_START = "▁"
UNKNOWN = "\ufdd0"  # A noncharacter, which stands for <unk> in decoded text.
LANGUAGE_TAG = re.compile(">>.*?<<")
PAD_ID, UNK_ID, BOS_ID, EOS_ID = range(4)  # in a tokenizer from `train_tokenizer`
# Tabs, and every character that some program treats as a line terminator.
LINE_BREAKS = re.compile("[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


class TokenizerSpec(Settings):
    """The `tokenizer` section of a model's config.json."""

    kind: Literal["sentencepiece", "t5", "marian"] = "sentencepiece"
    source_prefix: str = ""  # T5's task prefix, or the tag of the target language
    added_characters: str = ""  # characters that fine-tuning added to the vocabulary
    masked_characters: str = ""  # added characters that the model cannot copy reliably

    @property
    def file_names(self) -> tuple[str, ...]:
        if self.kind == "marian":
            return "source.spm", "target.spm", "vocab.json", "target_vocab.json"
        return (SENTENCEPIECE_FILE,)


def replace_line_breaks(text: str) -> str:
    return text if text.isprintable() else LINE_BREAKS.sub(" ", text)  # isprintable is much faster.


def encode_batch(
    processor: sentencepiece.SentencePieceProcessor, texts: list[str], **options: Any
) -> list[Any]:
    """Encode `texts`, one at a time if they are few: for a list, SentencePiece starts a thread pool."""
    if len(texts) > 64:
        return processor.encode(texts, **options)
    return [processor.encode(text, **options) for text in texts]


def count_unknown_characters(
    processor: sentencepiece.SentencePieceProcessor, piece_counts: Mapping[str, int]
) -> collections.Counter[str]:
    """Count the characters of out-of-vocabulary pieces, each of which may be a run of several characters."""
    character_counts = collections.Counter[str]()
    for piece, count in piece_counts.items():
        if processor.is_unknown(processor.piece_to_id(piece)):
            for character in piece:
                character_counts[character] += count
    return character_counts


def load_sentencepiece(files: Mapping[str, bytes], name: str) -> sentencepiece.SentencePieceProcessor:
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(files[name])
    except RuntimeError:
        raise UserError(f"{name} is damaged: SentencePiece cannot read it") from None
    return processor


class Tokenizer:
    """One SentencePiece model for source and target. Encoded sentences end with EOS."""

    def __init__(self, spec: TokenizerSpec, files: Mapping[str, bytes]) -> None:
        self.spec = spec
        self.files = dict(files)
        self._processor = load_sentencepiece(files, spec.file_names[0])

    def for_target(self, language: str) -> Self:
        """Return a tokenizer that prepends the tag of `language` to each source, or `self` if it has none."""
        tag = self._language_tags.get(canonicalize_language(language))
        if tag is None:
            return self
        tokenizer = copy.copy(self)
        tokenizer.spec = TokenizerSpec(source_prefix=tag)
        return tokenizer

    @functools.cached_property
    def _language_tags(self) -> dict[str, str]:
        """The tags, keyed by canonical code. A stored tag need not be canonical, as in `>>deu<<`."""
        if self.spec.kind != "sentencepiece":
            return {}
        tags = self._processor.id_to_piece(
            [token for token in self.vocabulary.never_generated if token > EOS_ID]
        )
        return {canonicalize_language(tag[2:-2]): tag for tag in tags}

    def get_bpe_merges(self) -> list[tuple[int, int] | None]:
        """Return, for each id, the ids of the two pieces that BPE merges into it.

        The entry of a single character or a special token is None.
        """
        processor = self._processor
        ids = {
            processor.id_to_piece(token): token
            for token in range(len(processor))
            if not (processor.is_control(token) or processor.is_byte(token) or processor.is_unknown(token))
        }

        def get_merge_rank(piece: str) -> int:
            # Ids follow the merge order, except that single characters come last.
            return ids[piece] if len(piece) > 1 else 0

        merges: list[tuple[int, int] | None] = [None] * len(processor)
        for piece, token in ids.items():
            splits = [(piece[:index], piece[index:]) for index in range(1, len(piece))]
            splits = [(left, right) for left, right in splits if left in ids and right in ids]
            if splits:
                left, right = min(splits, key=lambda split: max(map(get_merge_rank, split)))
                merges[token] = ids[left], ids[right]
        return merges

    @property
    def tag_pieces(self) -> list[str]:
        """The target language tag, or an empty list. It is a control symbol, so no text encodes to it."""
        if self.spec.kind == "sentencepiece" and self.spec.source_prefix:
            return [self.spec.source_prefix]
        return []

    def _prepare_sources(self, texts: Sequence[str]) -> list[str]:
        # No-break spaces are common in pasted text. Targets keep them, so that the model can generate them.
        prefix = "" if self.tag_pieces else self.spec.source_prefix
        return [replace_line_breaks(prefix + text).replace("\xa0", " ") for text in texts]

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = encode_batch(self._processor, self._prepare_sources(texts), add_eos=True)
        tag_ids = self._processor.piece_to_id(self.tag_pieces)
        return [tag_ids + ids for ids in encoded] if tag_ids else encoded

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return encode_batch(self._processor, [replace_line_breaks(text) for text in texts], add_eos=True)

    def decode(self, ids: Sequence[int], unknown: str = "") -> str:
        """Return the text of `ids` as one line, with the string `unknown` for each <unk>."""
        vocabulary_size = self._processor.vocab_size()
        unknown_id = self._processor.unk_id()
        # T5's output layer has more ids than its tokenizer.
        ids = [token for token in ids if token < vocabulary_size and (unknown or token != unknown_id)]
        if unknown_id in ids:
            pieces = [unknown if token == unknown_id else self._processor.id_to_piece(token) for token in ids]
            text = self._processor.decode_pieces(pieces)
        else:
            text = self._processor.decode(ids)
        # Byte pieces can decode to a line break, which would misalign the following output lines.
        return replace_line_breaks(text).strip(" ")

    @property
    def source_unknown_id(self) -> int:
        return self._processor.unk_id()

    @property
    def target_unknown_id(self) -> int:
        return self._processor.unk_id()

    def get_source_pieces(self, text: str) -> tuple[list[str], int]:
        """Return the piece for each source id of `text`, and how many of them are the tag or task prefix."""
        pieces = self._processor.encode(self._prepare_sources([text])[0], out_type=str)
        prefix_length = len(self.tag_pieces or self._processor.encode(self.spec.source_prefix))
        return [*self.tag_pieces, *pieces, "</s>"], prefix_length

    def get_target_pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the piece for each of the target `ids`."""
        return [
            self._processor.id_to_piece(token) if token < self._processor.vocab_size() else "<unk>"
            for token in ids
        ]

    def decode_pieces(self, tokens: Sequence[str]) -> str:
        """Return the text of the pieces `tokens`."""
        return self._processor.decode_pieces(list(tokens)).replace(WORD_START, " ").strip()

    def can_encode(self, text: str) -> bool:
        """Whether `text` encodes without <unk> or non-ASCII byte fallback, which is rare in training data."""
        processor = self._processor
        return not any(
            processor.is_unknown(token) or (processor.is_byte(token) and not text.isascii())
            for token in processor.encode(text)
        )

    def can_round_trip(self, text: str) -> bool:
        return self.decode(self.encode_target([text])[0]) == text

    def find_missing_pieces(self, texts: Sequence[str], is_target: bool) -> collections.Counter[str]:
        """Count the out-of-vocabulary characters or pieces that `texts` would encode as <unk>."""
        lines = [replace_line_breaks(text) for text in texts] if is_target else self._prepare_sources(texts)
        pieces = itertools.chain.from_iterable(encode_batch(self._processor, lines, out_type=str))
        return count_unknown_characters(self._processor, collections.Counter(pieces))

    def is_pretrained_character(self, character: str) -> bool:
        """Whether the model could generate `character` before any fine-tuning."""
        return character not in self.spec.added_characters and self.can_round_trip(character)

    def get_leading_tag(self, text: str) -> str:
        """Return the target language tag at the start of `text`, or "". Only Marian models have one."""
        return ""

    @property
    def has_two_vocabularies(self) -> bool:
        return self.files.get("vocab.json") != self.files.get("target_vocab.json")

    def matches_vocabulary(self, vocabulary: Vocabulary) -> bool:
        if self.spec.kind == "sentencepiece":
            return vocabulary == self.vocabulary
        return (
            self._processor.vocab_size() <= vocabulary.target_size
            and self._processor.eos_id() == vocabulary.end_id
        )

    @property
    def vocabulary(self) -> Vocabulary:
        """The Vocabulary of a new model. Valid only for a tokenizer from `train_tokenizer`."""
        size = self._processor.vocab_size()
        special_ids = itertools.takewhile(
            lambda token: token <= EOS_ID or self._processor.is_control(token), range(size)
        )
        return Vocabulary(
            source_size=size,
            target_size=size,
            pad_id=PAD_ID,
            start_id=BOS_ID,
            end_id=EOS_ID,
            never_generated=tuple(token for token in special_ids if token != EOS_ID),
        )
