"""The JAX twin as an engine of the Translator."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnmt.model.params import Params, weights_to_params
from jaxnmt.model.transformer import Transformer, TransformerOutput, build_tokens
from jaxnmt.search.beam_search import BeamSearch
from nmtcore.inference.engine import Engine, Trace
from nmtcore.inference.jobs import Job, JobItem
from nmtcore.inference.search_options import SearchOptions
from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import Weights


def get_inference_batch_tokens() -> int:
    """Tokens per inference batch. Small batches fit a CPU's caches, but would underutilise a GPU."""
    return 2048 if jax.default_backend() == "cpu" else 8192


@functools.partial(jax.jit, static_argnums=0)
def _run_forward(model: Transformer, params: Params, source: Array, target: Array) -> TransformerOutput:
    pad_id = model.config.vocabulary.pad_id
    return model.apply({"params": params}, build_tokens(source, pad_id), build_tokens(target, pad_id))  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnums=0)
def _score_targets(model: Transformer, params: Params, source: Array, target: Array) -> Array:
    log_probs = jax.nn.log_softmax(_run_forward(model, params, source, target).logits)
    target_log_probs = jnp.take_along_axis(log_probs, target[..., None], -1)[..., 0]
    return jnp.where(target == model.config.vocabulary.pad_id, 0, target_log_probs)


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _round_to_bucket_length(length: int) -> int:
    """Round `length` up to a power of two, at least 32, because each shape is compiled."""
    return max(32, _round_up_to_power_of_two(length))


def batch_by_length(engine: Engine, lengths: Sequence[int], beams: int) -> list[list[int]]:
    """The indices of `lengths`, longest first, in batches of similar length."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batches, start = [], 0
    while start < len(order):
        end = start + max(1, engine.batch_size(lengths[order[start]], beams))
        batches.append(order[start:end])
        start = end
    return batches


class JaxEngine:
    workers = 2  # One search's small steps leave cores idle, so run two searches at once.

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.model = Transformer(config)
        self.params = jax.device_put(weights_to_params(weights))
        self._pad_id = config.vocabulary.pad_id
        self._compiled_batch_sizes: dict[int, set[int]] = {}  # by bucket length

    def batch_size(self, length: int, beams: int) -> int:
        return get_inference_batch_tokens() // _round_to_bucket_length(length) // -(-beams // 8)

    def run(
        self, job: Job, items: Sequence[JobItem], on_progress: Callable[[int], object] | None = None
    ) -> list[Any]:
        """Run whole batches of similar length, because each shape is compiled."""
        results: dict[int, Any] = {}
        batches = batch_by_length(self, list(map(job.get_length, items)), job.rows_per_item)

        def run_batch(batch: list[int]) -> dict[int, Any]:
            return dict(zip(batch, job([items[index] for index in batch]), strict=True))

        with concurrent.futures.ThreadPoolExecutor(self.workers, "jaxnmt") as executor:
            # Only the last batch can be partial. It runs last, so that it can reuse a compiled shape.
            for finished in itertools.chain(
                executor.map(run_batch, batches[:-1]), map(run_batch, batches[-1:])
            ):
                results |= finished
                if on_progress:
                    on_progress(len(finished))
        return [results[index] for index in range(len(items))]

    def _pad_to_compiled_shape(self, *id_arrays: np.ndarray) -> list[np.ndarray]:
        """Pad [batch, length] arrays to one shape. Prefer a compiled shape, as a new one takes seconds."""
        row_count = len(id_arrays[0])
        length = _round_to_bucket_length(max(ids.shape[1] for ids in id_arrays))
        compiled_sizes = self._compiled_batch_sizes.setdefault(length, set())
        # Iterate over a copy, because another worker thread may add to the set.
        reusable_sizes = [size for size in tuple(compiled_sizes) if row_count <= size <= 16 * row_count]
        batch_size = min(reusable_sizes, default=_round_up_to_power_of_two(row_count))
        compiled_sizes.add(batch_size)
        return [self._pad_to_shape(ids, (batch_size, length)) for ids in id_arrays]

    def _pad_to_shape(self, ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        padding = [(0, padded_size - size) for padded_size, size in zip(shape, ids.shape, strict=True)]
        return np.pad(ids, padding, constant_values=self._pad_id)

    def search(
        self, source: np.ndarray, options: SearchOptions, terms: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        # The options are a static argument of jit, so pass the seed separately to avoid recompiling.
        beam_search = BeamSearch(self.model, options.model_copy(update={"seed": 0}))
        (source_ids,) = self._pad_to_compiled_shape(source)
        if terms is not None:
            term_shape = [max(4, _round_up_to_power_of_two(size)) for size in terms.shape[1:]]
            terms = self._pad_to_shape(terms, (len(source_ids), *term_shape))
        ids, scores = beam_search.search(
            self.params, jnp.asarray(source_ids), options.seed, jax.device_put(terms)
        )
        ids, scores = ids[: len(source)], scores[: len(source)]
        max_length = (ids != self._pad_id).sum(-1).max(initial=1)
        return ids[..., :max_length].astype(np.int64), scores

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        scores = _score_targets(self.model, self.params, *self._pad_to_compiled_shape(source, target))
        return np.asarray(scores)[: len(target), : target.shape[1]]

    def trace(self, source: np.ndarray, target: np.ndarray) -> Trace:
        return Trace(*map(np.asarray, _run_forward(self.model, self.params, source, target)))
