"""Local and linear attention match their quadratic definitions, and decode in bounded memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.models.t5.modeling_t5 import T5Attention

import jaxnmt.model.layers
import jaxnmt.model.masks
import jaxnmt.model.transformer
import torchnmt.model.layers
import torchnmt.model.masks
import torchnmt.model.transformer
from jaxnmt.model.params import weights_to_params
from nmtcore.errors import UserError
from nmtcore.inference.engine import Trace
from nmtcore.inference.probe import compute_relative_error
from nmtcore.model.config import Architecture
from nmtcore.model.positions import compute_relative_buckets
from tests.support.builders import PAD_ID, create_random_ids, create_random_weights, create_small_config
from torchnmt.model.params import weights_to_module

PREFIX = "encoder.layers.0.self_attention."


def compute_reference_attention(config, weights, x, segments, is_causal):
    """One row of self-attention in float64, with the full matrix of attention weights."""
    projected = x.astype(np.float64) @ weights[PREFIX + "query_key_value.weight"].T
    projected += weights[PREFIX + "query_key_value.bias"]
    queries, keys, values = projected.reshape(len(x), 3, config.heads, -1).transpose(1, 2, 0, 3)
    offsets = np.arange(len(x)) - np.arange(len(x))[:, None]
    mask = (segments[:, None] == segments) & ((offsets <= 0) | (not is_causal))
    if config.self_attention == "linear":
        queries, keys = (torch.nn.functional.elu(torch.tensor(part)).numpy() + 1 for part in (queries, keys))
        attention_weights = queries @ keys.mT * mask
    else:
        attention_weights = (
            np.exp(queries @ keys.mT / np.sqrt(config.head_size)) * mask * (abs(offsets) <= config.window)
        )
    attention_weights /= attention_weights.sum(-1, keepdims=True)
    attention_output = (attention_weights @ values).transpose(1, 0, 2).reshape(len(x), -1)
    output = attention_output @ weights[PREFIX + "output.weight"].T + weights[PREFIX + "output.bias"]
    return output, attention_weights


@settings(max_examples=12)
@given(
    window=st.sampled_from([None, 1, 16, 17, 50]),
    sentence_lengths=st.lists(st.integers(1, 150), min_size=1, max_size=4),
    padding=st.integers(0, 70),
    is_causal=st.booleans(),
)
@example(window=None, sentence_lengths=[64, 200, 3, 70], padding=70, is_causal=False)
@example(window=None, sentence_lengths=[64, 200, 3, 70], padding=5, is_causal=True)
@example(window=50, sentence_lengths=[200, 3], padding=130, is_causal=False)
@example(window=50, sentence_lengths=[200, 3], padding=0, is_causal=True)
def test_blockwise_attention_matches_the_quadratic_definition(window, sentence_lengths, padding, is_causal):
    config = create_small_config(
        **{"self_attention": "local", "window": window} if window else {"self_attention": "linear"}
    )
    weights = create_random_weights(config)
    segments = np.repeat([*range(1, len(sentence_lengths) + 1), 0], [*sentence_lengths, padding])
    x = np.random.default_rng(0).normal(size=(len(segments), config.width)).astype(np.float32)
    reference = compute_reference_attention(config, weights, x, segments, is_causal)

    @jax.jit
    def run_jax_attention(x, segments):
        attention_mask = jaxnmt.model.masks.AttentionBias(config, is_causal=is_causal).apply({}, segments)
        layer = jaxnmt.model.layers.EncoderLayer(config).bind(
            {"params": weights_to_params(weights)["encoder"]["layers_0"]}
        )
        return layer.self_attention(x, attention_mask, None)

    attention_mask = torchnmt.model.masks.AttentionBias(config, is_causal)(torch.tensor(segments[None]))
    attention = weights_to_module(config, weights).requires_grad_(False).encoder.layers[0].self_attention
    for results in (
        run_jax_attention(x[None], segments[None]),
        attention(torch.tensor(x[None]), attention_mask, True),
    ):
        for actual, expected in zip(results, reference, strict=True):
            assert compute_relative_error(np.asarray(actual)[0], expected) < 1e-5
    fused_output, _ = attention(torch.tensor(x[None]), attention_mask, False)
    assert compute_relative_error(fused_output[0].numpy(), reference[0]) < 1e-5


@pytest.mark.parametrize("variant", ["local", "local_relative", "linear"])
def test_the_twins_agree_over_many_blocks_and_windows_of_padding(get_twins, variant):
    twins = get_twins(variant)
    source, target = create_random_ids([150, 3, 0]), create_random_ids([70, 140, 0])
    jax_trace, script_trace = twins.jax.trace(source, target), twins.script.trace(source, target)
    for name, actual, expected in zip(Trace._fields, script_trace, jax_trace, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5, name


@pytest.mark.parametrize("attention_type", ["local", "linear"])
def test_no_length_by_length_matrix_is_materialized(attention_type):
    config = create_small_config(self_attention=attention_type)
    weights = create_random_weights(config)
    length = 2048
    ids = create_random_ids([length])
    model = jaxnmt.model.transformer.Transformer(config)
    encode = jax.jit(
        lambda params, ids: model.apply(
            params, jaxnmt.model.transformer.build_tokens(ids, PAD_ID), method="encode"
        )[0]
    )
    hlo = encode.lower({"params": weights_to_params(weights)}, jnp.asarray(ids)).as_text()
    assert f"{length}x{length}" not in hlo
    with torch.profiler.profile(record_shapes=True) as profile:
        weights_to_module(config, weights).encode(
            torchnmt.model.transformer.build_tokens(torch.tensor(ids), PAD_ID)
        )
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert shapes and all(shape.count(length) < 2 for shape in shapes)


@pytest.mark.parametrize(("variant", "expected_count"), [("default", 100), ("local", 36), ("linear", 2)])
def test_kv_cache_holds_entries_only_within_the_attention_window(get_twins, variant, expected_count):
    twins = get_twins(variant)
    cache = weights_to_module(twins.config, twins.weights).decoder.init_cache(1, 1)
    for length in range(1, 101):
        cache.reserve_step(1, length)
        cache.append_entries(torch.tensor([0]))
    assert cache.self_kv.entries.count_nonzero() == expected_count


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("count", "distance"), [(32, 128), (8, 20), (64, 256)])
def test_relative_buckets_match_t5(is_causal, count, distance):
    config = Architecture(positions="relative", relative_buckets=count, relative_distance=distance)
    offsets = torch.arange(-distance, distance + 1)
    expected = T5Attention._relative_position_bucket(offsets, not is_causal, count, distance)
    np.testing.assert_array_equal(compute_relative_buckets(config, is_causal), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"self_attention": "linear", "positions": "relative"}, "no scores"),
        ({"self_attention": "linear", "attention_dropout": 0.1}, "no weights"),
        ({"window": 20}, "without self_attention=local"),
        ({"relative_buckets": 16}, "without positions=relative"),
        ({"positions": "relative", "relative_distance": 16}, "more than half"),
    ],
)
def test_incompatible_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        Architecture.parse(options)
