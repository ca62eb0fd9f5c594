"""The tokenizer of an imported Marian model."""

import collections
import json
from collections.abc import Mapping, Sequence

from nmtcore.errors import UserError
from nmtcore.model.config import Vocabulary
from nmtcore.model.tokenizer import (
    LANGUAGE_TAG,
    WORD_START,
    Tokenizer,
    TokenizerSpec,
    count_unknown_characters,
    encode_batch,
    load_sentencepiece,
    replace_line_breaks,
)


class MarianTokenizer(Tokenizer):
    """One SentencePiece model per side segments the text, and a separate JSON table maps pieces to ids."""

    def __init__(self, spec: TokenizerSpec, files: Mapping[str, bytes]) -> None:
        super().__init__(spec, files)
        self._target_processor = load_sentencepiece(files, "target.spm")
        self._source_ids = self._read_ids("vocab.json")
        self._target_ids = self._read_ids("target_vocab.json")
        self._target_pieces = {token: piece for piece, token in self._target_ids.items()}

    def _read_ids(self, name: str) -> dict[str, int]:
        try:
            ids = json.loads(self.files[name])
        except ValueError as error:
            raise UserError(f"{name} is not valid JSON: {error}") from None
        if missing := {"<unk>", "</s>"} - set(ids):
            raise UserError(f"{name} lacks {' and '.join(sorted(missing))}")
        return ids

    def can_encode(self, text: str) -> bool:
        return all(piece in self._source_ids for piece in self._processor.encode(text, out_type=str))

    def find_missing_pieces(self, texts: Sequence[str], is_target: bool) -> collections.Counter[str]:
        processor = self._target_processor if is_target else self._processor
        ids = self._target_ids if is_target else self._source_ids
        encoded = encode_batch(processor, [replace_line_breaks(text) for text in texts], out_type=str)
        counts = collections.Counter(piece for pieces in encoded for piece in pieces if piece not in ids)
        # Pieces that SentencePiece has but the JSON table lacks.
        unmapped_counts = {
            piece: count for piece, count in counts.items() if not processor.is_unknown(processor[piece])
        }
        return count_unknown_characters(processor, counts) + collections.Counter(unmapped_counts)

    def get_leading_tag(self, text: str) -> str:
        match = LANGUAGE_TAG.match(text)
        return match.group() if match and match.group() in self._source_ids else ""

    def get_source_pieces(self, text: str) -> tuple[list[str], int]:
        # A tag at the start of the text overrides `spec.source_prefix`.
        text = replace_line_breaks(text if LANGUAGE_TAG.match(text) else self.spec.source_prefix + text)
        tags = [match.group()] if (match := LANGUAGE_TAG.match(text)) else []
        pieces = self._processor.encode(text.removeprefix("".join(tags)), out_type=str)
        return [*tags, *pieces, "</s>"], len(tags)

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        ids = self._source_ids
        return [[ids.get(piece, ids["<unk>"]) for piece in self.get_source_pieces(text)[0]] for text in texts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        ids = self._target_ids
        lines = [replace_line_breaks(text) for text in texts]
        encoded = encode_batch(self._target_processor, lines, out_type=str)
        return [[ids.get(piece, ids["<unk>"]) for piece in (*pieces, "</s>")] for pieces in encoded]

    def get_target_pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._target_pieces.get(token, "<unk>") for token in ids]

    @property
    def source_unknown_id(self) -> int:
        return self._source_ids["<unk>"]

    @property
    def target_unknown_id(self) -> int:
        return self._target_ids["<unk>"]

    def decode(self, ids: Sequence[int], unknown: str = "") -> str:
        replacements = {"<unk>": unknown, "<pad>": "", "</s>": ""}
        pieces = list(filter(None, (replacements.get(piece, piece) for piece in self.get_target_pieces(ids))))
        text = self._target_processor.decode_pieces(pieces).replace(WORD_START, " ")
        return replace_line_breaks(text).strip()

    def matches_vocabulary(self, vocabulary: Vocabulary) -> bool:
        return (
            max(self._source_ids.values()) < vocabulary.source_size
            and max(self._target_ids.values()) < vocabulary.target_size
            and self._target_ids["</s>"] == vocabulary.end_id
        )
