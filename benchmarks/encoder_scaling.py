"""Time and peak memory of Transformer-base's encoder on one input of 256, 1,024 and 4,096 tokens.

    python -m benchmarks.encoder_scaling

Memory is the increase in RSS during the forward pass, so it excludes the weights. This needs Linux's /proc.
"""

import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from nmtcore.model.config import ModelConfig, Vocabulary
from nmtcore.model.weights import initialize_weights

VARIANTS = {
    "full": {},
    "relative": {"positions": "relative"},
    "local": {"self_attention": "local"},
    "linear": {"self_attention": "linear"},
}
LENGTHS = (256, 1024, 4096)
VOCABULARY = Vocabulary(source_size=100, target_size=100, pad_id=0, start_id=2, end_id=3)
Forward = Callable[[], object]


def build_jax_forward(config: ModelConfig, ids: np.ndarray) -> Forward:
    import jax

    from jaxnmt.engine import JaxEngine
    from jaxnmt.model.transformer import build_tokens

    engine = JaxEngine(config, initialize_weights(config, 0))
    arguments = {"params": engine.params}, build_tokens(jax.numpy.asarray(ids), VOCABULARY.pad_id)
    encode = jax.jit(lambda *inputs: engine.model.apply(*inputs, method="encode")[0])
    compiled = encode.lower(*arguments).compile()
    return lambda: compiled(*arguments).block_until_ready()


def build_torch_forward(config: ModelConfig, ids: np.ndarray) -> Forward:
    import torch

    from torchnmt.model.params import weights_to_module
    from torchnmt.model.transformer import build_tokens

    model = weights_to_module(config, initialize_weights(config, 0)).requires_grad_(False)
    # The warm-up loads shared libraries, whose memory must not count towards the forward pass.
    model.encode(build_tokens(torch.tensor(ids[:, :2]), VOCABULARY.pad_id))
    return lambda: model.encode(build_tokens(torch.tensor(ids), VOCABULARY.pad_id))


def read_memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_forward(build_forward: Callable[..., Forward], variant: str, length: int) -> tuple[float, float]:
    """Return the median seconds after one warm-up pass, and the peak increase in RSS in MiB."""
    config = ModelConfig(**VARIANTS[variant], decoder_layers=1, vocabulary=VOCABULARY)
    forward = build_forward(config, np.random.default_rng(0).integers(4, 100, (1, length)))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak RSS (VmHWM) of this process.
    initial_mib = read_memory_mib("VmRSS")
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        forward()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:]), read_memory_mib("VmHWM") - initial_mib


def measure_in_subprocess(*arguments: object) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure_forward, arguments)


def main() -> None:
    print("| twin | attention |", *(f"{length:,} tokens |" for length in LENGTHS))
    for twin, build_forward in (("Torch", build_torch_forward), ("JAX", build_jax_forward)):
        for variant in VARIANTS:
            cells = []
            for length in LENGTHS:
                os.environ.pop("MALLOC_MMAP_THRESHOLD_", None)
                seconds, _ = measure_in_subprocess(build_forward, variant, length)
                # Slower, but malloc then unmaps every freed tensor, so the peak RSS is exact.
                os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
                _, peak_mib = measure_in_subprocess(build_forward, variant, length)
                cells.append(f"{seconds * 1000:,.0f} ms, {peak_mib:,.0f} MiB |")
            print(f"| {twin} | {variant} |", *cells, flush=True)


if __name__ == "__main__":
    main()
