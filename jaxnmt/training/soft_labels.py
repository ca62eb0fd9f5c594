"""Soft labels: the teacher's top-k tokens at every target position, computed once and cached on disk."""

import functools
import hashlib
import math
import shutil
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnmt.config.task_schema import DistillConfig
from jaxnmt.data.loader import SoftLabels
from jaxnmt.data.packing import Batch, BatchPacker
from jaxnmt.data.preparation import PreparedData
from jaxnmt.data.text_store import CHUNK_PAIRS, StoredCorpus
from jaxnmt.data.token_store import TokenSequences, TokenStore
from jaxnmt.engine import get_inference_batch_tokens
from jaxnmt.model.params import Params, weights_to_params
from jaxnmt.model.transformer import Tokens, Transformer
from nmtcore.errors import UserError, report_damaged_file
from nmtcore.model.config import ModelConfig
from nmtcore.model.directory import Model, compute_weights_checksum, load_model
from nmtcore.model.weights import Weights
from nmtcore.system import atomic
from nmtcore.system.console import create_progress_bar, log_message

_DTYPES_BY_FILE = {"ids": np.int32, "logits": np.float16}  # Each file is [target tokens, k].
_CHUNK_COUNT_FILE = "chunks_done"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_top_k(model: Transformer, k: int, params: Params, batch: Batch) -> tuple[Array, Array]:
    """Return ids and logits [rows, length, k]. The largest logit of each position is shifted to 0."""
    output = model.apply({"params": params}, *(Tokens(*map(jnp.asarray, side)) for side in batch.sides))
    logits, ids = jax.lax.top_k(output.logits, k)  # type: ignore[union-attr]
    # Not logits[..., :1]: after a slice, XLA would sort the entire vocabulary.
    return ids, logits - logits.max(-1, keepdims=True)


def _list_target_pieces(model: Model) -> list[str]:
    return model.tokenizer.get_target_pieces(range(model.metadata.model.vocabulary.target_size))


def map_ids_to_teacher(student: Model, teacher: Model) -> np.ndarray:
    """Return, for each of the student's target ids, the teacher's id of the same piece."""
    student_pieces = _list_target_pieces(student)
    # Characters that were added to the student's vocabulary map to the teacher's <unk>.
    added_pieces = student_pieces[len(student_pieces) - student.metadata.model.vocabulary.added_size :]
    teacher_ids = dict.fromkeys(added_pieces, teacher.tokenizer.target_unknown_id)
    # Reversed, so that a duplicated piece gets its lowest id.
    for token_id, piece in reversed(list(enumerate(_list_target_pieces(teacher)))):
        teacher_ids[piece] = token_id
    if not set(student_pieces) <= teacher_ids.keys():
        raise UserError("soft labels need the teacher's vocabulary, which `jaxnmt distill` gives the student")
    return np.array([teacher_ids[piece] for piece in student_pieces], np.int32)


def _restrict_to_student_vocabulary(teacher: Model, student: Model) -> tuple[ModelConfig, Weights]:
    """Return the teacher with the student's target ids, so that it computes no unused logits."""
    teacher_ids = map_ids_to_teacher(student, teacher)
    config, weights = teacher.metadata.model, teacher.weights
    target_tables = {
        name: table[teacher_ids]
        for name, table in weights.items()
        if name.startswith("embeddings.") and name != "embeddings.source"
    }
    vocabulary = student.metadata.model.vocabulary.model_copy(
        update={"source_size": config.vocabulary.source_size}
    )
    return (
        config.model_copy(update={"vocabulary": vocabulary, "share_embeddings": False}),
        {"embeddings.source": weights["embeddings.target"]} | weights | target_tables,
    )


class _SoftLabelWriter:
    def __init__(self, teacher: Model, student: Model, data: PreparedData, labels: SoftLabels) -> None:
        config, weights = _restrict_to_student_vocabulary(teacher, student)
        self._model = Transformer(config)
        self._params = jax.device_put(weights_to_params(weights))
        self._teacher_tokenizer = teacher.tokenizer
        self._data = data
        self._labels = labels
        self._packer = BatchPacker(0, get_inference_batch_tokens())  # Any pad id works: segments mask it.

    def write_labels(self, corpus: StoredCorpus, pair_indices: np.ndarray) -> None:
        """Run the teacher on its own tokenisation of the sources and the student's of the targets."""
        tokenizer = self._teacher_tokenizer.for_target(corpus.direction.target)
        source_ids = tokenizer.encode_source(self._data.texts.sides[0].read_lines(pair_indices))
        targets = self._data.tokens.target.select(pair_indices)
        pairs = TokenStore(TokenSequences.from_lists(source_ids), targets)
        for plan in self._packer.plan_batches(pairs):
            batch = self._packer.build_batch(pairs, plan)
            token_indices = pairs.target.select(self._packer.get_pair_indices(plan)).get_token_indices()
            top_k = _compute_top_k(self._model, self._labels.ids.shape[1], self._params, batch)
            for array, values in zip(self._labels, top_k, strict=True):
                array[token_indices] = np.asarray(values)[batch.target.segments > 0]


def _read_completed_chunk_count(directory: Path, chunk_count: int, shape: tuple[int, int]) -> int:
    """Return how many of the `chunk_count` chunks `directory` holds, after checking its files' sizes."""
    with report_damaged_file(directory, "delete that directory, and the same command computes it again"):
        path = directory / _CHUNK_COUNT_FILE
        completed_count = int(path.read_text()) if path.exists() else 0
        if not 0 <= completed_count <= chunk_count:
            raise ValueError(f"{path.name} is {completed_count}, expected 0 to {chunk_count}")
        if completed_count:  # NumPy would extend a truncated file with zeros.
            sizes = {file.name: file.stat().st_size for file in directory.iterdir()}
            for name, dtype in _DTYPES_BY_FILE.items():
                if sizes[name] != (expected := math.prod(shape) * np.dtype(dtype).itemsize):
                    raise ValueError(f"{name} has {sizes[name]:,} bytes, expected {expected:,}")
    return completed_count


def _open_memmaps(directory: Path, shape: tuple[int, int], mode: Literal["r", "r+", "w+"]) -> list[np.memmap]:
    return [np.memmap(directory / name, dtype, mode, shape=shape) for name, dtype in _DTYPES_BY_FILE.items()]


def load_or_compute_soft_labels(
    config: DistillConfig, student: Model, data: PreparedData, cache_directory: Path
) -> SoftLabels:
    """Load the soft labels of `data`, after computing the chunks that `cache_directory` does not hold."""
    assert config.teacher
    k = min(config.top_k, student.metadata.model.vocabulary.target_size)
    key = hashlib.sha256(f"{data.name} {compute_weights_checksum(config.teacher)} {k}".encode()).hexdigest()
    directory = cache_directory / key[:16]
    chunks = []
    for corpus in data.texts.training:
        pair_indices = data.get_pair_indices(corpus)
        for start in range(0, len(pair_indices), CHUNK_PAIRS):
            chunks.append((corpus, pair_indices[start : start + CHUNK_PAIRS]))
    shape = len(data.tokens.target.ids), k
    completed_count = _read_completed_chunk_count(directory, len(chunks), shape)
    if completed_count < len(chunks):
        if not completed_count:
            for outdated_directory in cache_directory.glob("[0-9a-f]" * len(directory.name)):
                shutil.rmtree(outdated_directory)
            directory.mkdir(parents=True)
        arrays = _open_memmaps(directory, shape, "r+" if completed_count else "w+")
        writer = _SoftLabelWriter(load_model(config.teacher), student, data, SoftLabels(*arrays))
        pair_count = sum(len(pair_indices) for _, pair_indices in chunks)
        log_message(f"Computing the teacher's top {k} tokens for {pair_count:,} pairs")
        with create_progress_bar() as bar:
            for chunk_index in bar.track(range(completed_count, len(chunks)), description="soft labels"):
                writer.write_labels(*chunks[chunk_index])
                for array in arrays:
                    array.flush()
                atomic.write_bytes(directory / _CHUNK_COUNT_FILE, str(chunk_index + 1).encode())
    return SoftLabels(*_open_memmaps(directory, shape, "r"))
