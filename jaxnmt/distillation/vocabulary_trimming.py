"""Builds a student's vocabulary by removing the teacher's pieces that the training data does not need."""

import json
from collections.abc import Iterable

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from nmtcore.model.config import Vocabulary
from nmtcore.model.directory import load_tokenizer
from nmtcore.model.tokenizer import Tokenizer
from nmtcore.readers.pairs import Pair

# Marian maps pieces to ids in these files. Other tokenizers use the SentencePiece model's order.
_ID_TABLE_FILES = ("vocab.json", "target_vocab.json")


def _collect_used_pieces(tokenizer: Tokenizer, pairs: Iterable[Pair]) -> set[str]:
    used_pieces: set[str] = set()
    for source, target in pairs:
        used_pieces.update(tokenizer.get_source_pieces(source)[0])
        used_pieces.update(tokenizer.get_target_pieces(tokenizer.encode_target([target])[0]))
    return used_pieces


def _list_pieces(proto: ModelProto) -> list[str]:
    return [entry.piece for entry in proto.pieces]


def _find_required_pieces(
    proto: ModelProto, used_pieces: set[str], id_table: dict[str, int] | None
) -> set[str]:
    """Return `used_pieces`, and those whose removal could change segmentation or make text unencodable."""
    if proto.trainer_spec.model_type == TrainerSpec.BPE:  # BPE builds a piece by merging its substrings.
        used_pieces = {
            piece[start:stop]
            for piece in used_pieces
            for stop in range(len(piece) + 1)
            for start in range(stop)
        }
    pieces_with_ids = {piece for piece in _list_pieces(proto) if id_table is None or piece in id_table}
    return {
        entry.piece
        for entry in proto.pieces
        if entry.type != entry.NORMAL
        or entry.piece in used_pieces
        or len(entry.piece) == 1
        or not set(entry.piece) <= pieces_with_ids  # Single characters could not replace it.
        or entry.piece not in pieces_with_ids
    }


def _serialize_without_pieces(proto: ModelProto, removed_pieces: set[str]) -> bytes:
    return ModelProto(
        pieces=[entry for entry in proto.pieces if entry.piece not in removed_pieces],
        trainer_spec=proto.trainer_spec,
        normalizer_spec=proto.normalizer_spec,
        denormalizer_spec=proto.denormalizer_spec,
    ).SerializeToString()


def _assign_ids(pieces: list[str], removed_pieces: set[str]) -> dict[str, int]:
    remaining_pieces = (piece for piece in pieces if piece not in removed_pieces)
    return {piece: token_id for token_id, piece in enumerate(remaining_pieces)}


def trim_vocabulary(
    tokenizer: Tokenizer, vocabulary: Vocabulary, pairs: Iterable[Pair]
) -> tuple[Tokenizer, Vocabulary]:
    """Return a smaller tokenizer that segments `pairs` like `tokenizer`, and can encode the same texts."""
    if tokenizer.spec.kind == "t5":  # The student has one task, so it needs no task prefix.
        tokenizer = load_tokenizer(tokenizer.spec.model_copy(update={"source_prefix": ""}), tokenizer.files)
    files = tokenizer.files
    id_tables = {name: json.loads(files[name]) for name in _ID_TABLE_FILES if name in files}
    protos = {name: ModelProto.FromString(files[name]) for name in files if name not in id_tables}
    used_pieces = _collect_used_pieces(tokenizer, pairs)
    removed_pieces = {piece for proto in protos.values() for piece in _list_pieces(proto)}
    # Sorting puts source.spm before target.spm, as in _ID_TABLE_FILES.
    for name, id_table in zip(sorted(protos), list(id_tables.values()) or [None], strict=True):
        removed_pieces -= _find_required_pieces(protos[name], used_pieces, id_table)

    if id_tables:
        piece_lists = [sorted(id_table, key=id_table.get) for id_table in id_tables.values()]
    else:
        piece_lists = [_list_pieces(proto) for proto in protos.values()]
    source_ids = _assign_ids(piece_lists[0], removed_pieces)
    target_ids = _assign_ids(piece_lists[-1], removed_pieces)

    def remap_target_id(token_id: int) -> int:
        return target_ids[tokenizer.get_target_pieces([token_id])[0]]

    # Both sides use one pad id, so the source piece that has this id swaps ids with the source's <pad>.
    pad_id = remap_target_id(vocabulary.pad_id)
    source_pad_id = source_ids.get(tokenizer.get_target_pieces([vocabulary.pad_id])[0], len(source_ids))
    swapped_ids = {pad_id: source_pad_id, source_pad_id: pad_id}
    source_ids = {piece: swapped_ids.get(token_id, token_id) for piece, token_id in source_ids.items()}
    trimmed_files = {name: _serialize_without_pieces(proto, removed_pieces) for name, proto in protos.items()}
    for name, id_table in zip(id_tables, (source_ids, target_ids), strict=False):
        trimmed_files[name] = json.dumps(id_table).encode()
    return load_tokenizer(tokenizer.spec, trimmed_files), Vocabulary(
        source_size=max(pad_id, *source_ids.values()) + 1,
        target_size=len(target_ids),
        pad_id=pad_id,
        start_id=remap_target_id(vocabulary.start_id),
        end_id=remap_target_id(vocabulary.end_id),
        never_generated=tuple(sorted(set(map(remap_target_id, vocabulary.never_generated)))),
    )
