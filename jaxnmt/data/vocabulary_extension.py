"""Adding the characters that a corpus needs to an imported model's vocabulary, before fine-tuning."""

import collections
import itertools
import json
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from nmtcore.model.config import Vocabulary
from nmtcore.model.directory import Model, ModelMetadata, load_tokenizer
from nmtcore.model.tokenizer import SENTENCEPIECE_FILE, Tokenizer
from nmtcore.model.weights import Weights
from nmtcore.readers.pairs import Pair

MAX_ADDED_PIECES = 10_000  # The most frequent ones are added.
# An added letter with fewer source occurrences stays masked: its words are copied, not translated.
MIN_UNMASKED_COUNT = 100
_UNKNOWN_WEIGHT = 0.75  # the weight of <unk>'s embedding in a new row


def _count_missing_pieces(tokenizer: Tokenizer, pairs: Iterable[Pair]) -> list[collections.Counter[str]]:
    """Count the out-of-vocabulary pieces of `pairs`. Returns [source counts, target counts]."""
    counts = [collections.Counter[str](), collections.Counter[str]()]
    for chunk in itertools.batched(pairs, 5000):
        for is_target, texts in enumerate(zip(*chunk, strict=True)):
            counts[is_target].update(tokenizer.find_missing_pieces(texts, bool(is_target)))
    return counts


def _append_pieces(serialized: bytes, pieces: Iterable[str], first_id: int = 0) -> bytes:
    """Append the missing single-character `pieces` to a SentencePiece model, with ids >= `first_id`."""
    model = ModelProto.FromString(serialized)
    existing_pieces = {piece.piece for piece in model.pieces}
    lowest_score = min(piece.score for piece in model.pieces)
    for token_id in range(len(model.pieces), first_id):  # T5 has embeddings past its last piece.
        model.pieces.add(piece=f"<unused_{token_id}>", type=ModelProto.SentencePiece.CONTROL)
    for piece in pieces:
        if len(piece) == 1 and piece not in existing_pieces:
            model.pieces.add(piece=piece, score=lowest_score)
    return model.SerializeToString()


def _extend_tokenizer_files(
    files: Mapping[str, bytes], pieces: list[str], vocabulary: Vocabulary
) -> dict[str, bytes]:
    if SENTENCEPIECE_FILE in files:
        return {SENTENCEPIECE_FILE: _append_pieces(files[SENTENCEPIECE_FILE], pieces, vocabulary.target_size)}
    extended_files = {}
    for model_name, ids_name, size in (
        ("source.spm", "vocab.json", vocabulary.source_size),
        ("target.spm", "target_vocab.json", vocabulary.target_size),
    ):
        # A piece that this side has already keeps its id.
        ids = dict(zip(pieces, itertools.count(size))) | json.loads(files[ids_name])
        extended_files[model_name] = _append_pieces(files[model_name], pieces)
        extended_files[ids_name] = json.dumps(ids, ensure_ascii=False).encode()
    return extended_files


def extend_vocabulary(
    metadata: ModelMetadata, tokenizer: Tokenizer, pairs: Iterable[Pair]
) -> tuple[ModelMetadata, Tokenizer]:
    """Add an id for each piece of `pairs` that would be <unk>. Existing ids do not change."""
    if tokenizer.spec.kind == "sentencepiece":  # It falls back to bytes.
        return metadata, tokenizer
    source_counts, target_counts = _count_missing_pieces(tokenizer, pairs)
    pieces = [piece for piece, _ in (source_counts + target_counts).most_common(MAX_ADDED_PIECES)]
    if not pieces:
        return metadata, tokenizer
    characters = [piece for piece in pieces if len(piece) == 1]
    masked_characters = [
        piece for piece in characters if not piece.isalpha() or source_counts[piece] < MIN_UNMASKED_COUNT
    ]
    spec = tokenizer.spec
    vocabulary = metadata.model.vocabulary
    spec = spec.model_copy(
        update={
            "added_characters": spec.added_characters + "".join(characters),
            "masked_characters": spec.masked_characters + "".join(masked_characters),
        }
    )
    tokenizer = load_tokenizer(spec, _extend_tokenizer_files(tokenizer.files, pieces, vocabulary))
    sizes = {
        name: getattr(vocabulary, name) + len(pieces) for name in ("source_size", "target_size", "added_size")
    }
    config = metadata.model.model_copy(update={"vocabulary": vocabulary.model_copy(update=sizes)})
    return metadata.model_copy(update={"model": config, "tokenizer": spec}), tokenizer


def _find_similar_id(piece: str, tokenizer: Tokenizer) -> int | None:
    """The last target id of `piece` in lower case or without its accent."""
    for form in (piece.lower(), unicodedata.normalize("NFKD", piece)[0]):
        if tokenizer.can_round_trip(form):
            return tokenizer.encode_target([form])[0][-2]
    return None


def extend_embeddings(pretrained: Model, vocabulary: Vocabulary, tokenizer: Tokenizer) -> Weights:
    """Return `pretrained.weights` with an embedding row for each id that `vocabulary` has added.

    A new row interpolates between that of <unk>, which its piece was encoded as before, and that of a similar
    or random token. Its logit is therefore never the largest, so the initial translations are unchanged.
    """
    weights = dict(pretrained.weights)
    new_ids = range(pretrained.metadata.model.vocabulary.target_size, vocabulary.target_size)
    similar_ids = [
        _find_similar_id(piece, pretrained.tokenizer) for piece in tokenizer.get_target_pieces(new_ids)
    ]
    for name, table in pretrained.weights.items():
        if name.startswith("embeddings.") and new_ids:
            is_source = name == "embeddings.source"
            unknown_id = (
                pretrained.tokenizer.source_unknown_id
                if is_source
                else pretrained.tokenizer.target_unknown_id
            )
            usable_ids = np.setdiff1d(np.arange(len(table)), vocabulary.never_generated)
            random_ids = np.random.default_rng(0).choice(usable_ids, len(new_ids)).tolist()
            other_ids = [
                random_id if is_source or similar_id is None else similar_id
                for similar_id, random_id in zip(similar_ids, random_ids, strict=True)
            ]
            new_rows = _UNKNOWN_WEIGHT * table[unknown_id] + (1 - _UNKNOWN_WEIGHT) * table[other_ids]
            weights[name] = np.concatenate([table, new_rows])
    return weights
