"""Canonical weight names and shapes. Both twins use them unchanged, so conversion only copies."""

import math
import os
from collections.abc import Iterable, Mapping

import numpy as np

from nmtcore.errors import UserError
from nmtcore.model.config import ModelConfig

Weights = dict[str, np.ndarray]


def get_weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Return the shape of every weight, keyed by name. Matrices are [out_features, in_features]."""
    width = config.width
    attention_width = config.attention_width
    feed_forward_width = config.feed_forward_width
    expanded_width = 2 * feed_forward_width if config.gated else feed_forward_width
    shapes: dict[str, tuple[int, ...]] = {"embeddings.target": (config.vocabulary.target_size, width)}
    if not config.share_embeddings:
        shapes["embeddings.source"] = (config.vocabulary.source_size, width)
    if not config.tie_output:
        shapes["embeddings.output"] = (config.vocabulary.target_size, width)
    if config.output_bias:
        shapes["embeddings.output_bias"] = (config.vocabulary.target_size,)

    def add_linear(name: str, out_features: int, in_features: int) -> None:
        shapes[f"{name}.weight"] = (out_features, in_features)
        if config.biases:
            shapes[f"{name}.bias"] = (out_features,)

    def add_norm(name: str) -> None:
        shapes[f"{name}.gain"] = (width,)
        if config.norm == "layer":
            shapes[f"{name}.bias"] = (width,)

    for stack, layer_count in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        for layer in (f"{stack}.layers.{index}" for index in range(layer_count)):
            add_linear(f"{layer}.self_attention.query_key_value", 3 * attention_width, width)
            add_linear(f"{layer}.self_attention.output", width, attention_width)
            add_norm(f"{layer}.self_residual.norm")
            if stack == "decoder":
                add_linear(f"{layer}.cross_attention.query", attention_width, width)
                add_linear(f"{layer}.cross_attention.key_value", 2 * attention_width, width)
                add_linear(f"{layer}.cross_attention.output", width, attention_width)
                add_norm(f"{layer}.cross_residual.norm")
            add_linear(f"{layer}.feed_forward.expand", expanded_width, width)
            add_linear(f"{layer}.feed_forward.contract", width, feed_forward_width)
            add_norm(f"{layer}.feed_forward_residual.norm")
        if config.has_relative_bias:
            shapes[f"{stack}.visibility.relative_bias"] = (config.relative_buckets, config.heads)
        if config.norm_place == "pre":
            add_norm(f"{stack}.final_norm")
    return shapes


def _check_host_memory(config: ModelConfig) -> None:
    """Fail early: with overcommit, each allocation would succeed and the OOM killer would end the process."""
    parameter_count = sum(map(math.prod, get_weight_shapes(config).values()))
    required_bytes = 2 * 4 * parameter_count  # in float32: the weights, and a checkpoint's copy of them
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if required_bytes > memory_bytes:
        raise UserError(
            f"a model of {parameter_count:,} parameters needs more than {required_bytes / 1e9:,.0f} GB "
            f"of memory, and this machine has {memory_bytes / 1e9:,.0f} GB; lower model.width, "
            "model.feed_forward_width, model.head_width, model.encoder_layers or model.decoder_layers"
        )


def initialize_weights(config: ModelConfig, seed: int) -> Weights:
    """Return Xavier-uniform matrices, unit gains, zero biases, and embeddings of about unit norm."""
    _check_host_memory(config)
    rng = np.random.default_rng(seed)

    def initialize_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith(".weight"):
            limit = np.sqrt(6 / sum(shape))
            return rng.uniform(-limit, limit, shape)
        if name.startswith("embeddings.") and len(shape) == 2:
            return rng.normal(0, config.width**-0.5, shape)
        if name.endswith(".relative_bias"):
            # This bias may be the only position signal, so heads start with a preference for nearby tokens.
            buckets_per_direction = shape[0] // 2 if name.startswith("encoder") else shape[0]
            return -np.outer(np.arange(shape[0]) % buckets_per_direction, np.geomspace(0.5, 0.05, shape[1]))
        return np.ones(shape) if name.endswith(".gain") else np.zeros(shape)

    return {
        name: initialize_tensor(name, shape).astype(np.float32)
        for name, shape in get_weight_shapes(config).items()
    }


def check_weights(weights: Mapping[str, np.ndarray], config: ModelConfig, origin: object) -> None:
    """Raise UserError, naming `origin`, unless `weights` has exactly the names and shapes of `config`."""
    expected = get_weight_shapes(config)
    if missing := expected.keys() - weights.keys():
        raise UserError(f"{origin} lacks the tensors {format_names(missing)}")
    if unexpected := weights.keys() - expected.keys():
        raise UserError(f"{origin} has tensors that its config does not define: {format_names(unexpected)}")
    for name, shape in expected.items():
        if weights[name].shape != shape:
            raise UserError(f"{origin}: {name} has shape {weights[name].shape}, but the config needs {shape}")


def convert_to_float32(weights: Weights, origin: object) -> Weights:
    for name, tensor in weights.items():
        if tensor.dtype.name not in ("float32", "float16", "bfloat16", "float64"):
            raise UserError(
                f"{origin}: {name} has dtype {tensor.dtype}; save it as float32, float16 or bfloat16, "
                "and quantize with `torchnmt export --int8`"
            )
    return {name: tensor.astype(np.float32, copy=False) for name, tensor in weights.items()}


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` sorted names for a message, as in "a, b and 3 more"."""
    sorted_names = sorted(names)
    omitted_count = len(sorted_names) - max_count
    return ", ".join(sorted_names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def average_weights(checkpoints: Iterable[Weights]) -> Weights:
    """Return the element-wise mean of `checkpoints`, holding one of them in memory at a time."""
    sums: Weights = {}
    count = 0
    for weights in checkpoints:
        count += 1
        for name, tensor in weights.items():
            sums[name] = sums.get(name, 0) + tensor.astype(np.float64)
    return {name: (total / count).astype(np.float32) for name, total in sums.items()}
