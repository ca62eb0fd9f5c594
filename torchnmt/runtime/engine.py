"""The Torch twin, eager or scripted, as an engine of the Translator."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from nmtcore.inference.engine import Trace
from nmtcore.inference.jobs import Job, JobItem
from nmtcore.inference.search_options import SearchOptions
from nmtcore.model.config import ModelConfig
from torchnmt.ops.cpu import jit
from torchnmt.runtime.batches import get_batch_limits
from torchnmt.runtime.inference_module import InferenceModule
from torchnmt.runtime.kernel_module import KernelLinear, KernelModule
from torchnmt.runtime.quantization import StoredWeights, build_inference_model, create_packed_linear
from torchnmt.runtime.scheduler import get_scheduler


def build_reference_module(
    config: ModelConfig, weights: StoredWeights, device: torch.device
) -> InferenceModule:
    return (
        InferenceModule(build_inference_model(config, weights, create_packed_linear), config)
        .eval()
        .to(device)
    )


def build_inference_module(
    config: ModelConfig, weights: StoredWeights, device: torch.device
) -> InferenceModule:
    """The fastest module for `device`. It takes the projections out of `weights`."""
    if device.type != "cpu" or not jit.IS_SUPPORTED:
        return build_reference_module(config, weights, device)
    module_class = InferenceModule if config.self_attention == "linear" else KernelModule
    return module_class(build_inference_model(config, weights, KernelLinear), config).eval()


@contextlib.contextmanager
def _inference_context() -> Iterator[None]:
    # TorchScript's optimiser slows the first calls, and does not speed up later ones.
    with torch.inference_mode(), torch.jit.optimized_execution(False):
        yield


class TorchEngine:
    """Runs an InferenceModule, or a TorchScript program that was compiled from one in any release."""

    def __init__(self, module: InferenceModule) -> None:
        self.module = module
        self._device = module.never_generated.device
        self.workers = torch.get_num_threads() if self._device.type == "cpu" else 1
        self._limits = get_batch_limits(module)

    def batch_size(self, length: int, beams: int) -> int:
        # The cross-attention KV cache is as large as one more beam's.
        return min(self._limits.cached_tokens // length // (beams + 1), self._limits.rows // beams)

    def run(
        self, job: Job, items: Sequence[JobItem], on_progress: Callable[[int], object] | None = None
    ) -> list[Any]:
        return get_scheduler(self.workers).run(job, items, on_progress)

    def _to_tensor(self, ids: np.ndarray) -> torch.Tensor:
        return torch.tensor(ids, dtype=torch.int64, device=self._device)

    @_inference_context()
    def search(
        self, source: np.ndarray, options: SearchOptions, terms: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        term_ids = None if terms is None else self._to_tensor(terms)
        # An older export has another default margin.
        keywords = options.model_dump() | {"prune": options.pruning_margin}
        ids, scores = self.module(self._to_tensor(source), **keywords, terms=term_ids)
        return ids.numpy(force=True), scores.numpy(force=True)

    @_inference_context()
    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.module.score(self._to_tensor(source), self._to_tensor(target)).numpy(force=True)

    @_inference_context()
    def trace(self, source: np.ndarray, target: np.ndarray) -> Trace:
        logits, encoder_states, *attention_maps = self.module.trace(
            self._to_tensor(source), self._to_tensor(target)
        )
        tensors = logits, encoder_states, *map(torch.stack, attention_maps)
        return Trace(*(tensor.numpy(force=True) for tensor in tensors))
