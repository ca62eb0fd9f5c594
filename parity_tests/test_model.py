"""The twins' float32 outputs match, with every parameter random and with padded batches."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import jaxnmt.model.layers
import jaxnmt.model.modules
import jaxnmt.model.params
import jaxnmt.model.transformer
import torchnmt.model.layers
import torchnmt.model.modules
import torchnmt.model.params
import torchnmt.model.transformer
from jaxnmt.data.packing import Batch, BatchPacker
from jaxnmt.data.token_store import TokenSequences, TokenStore
from jaxnmt.model.kv_cache import grow_cache, is_cache_full
from jaxnmt.training.loss import Objective, compute_summed_loss
from nmtcore.inference.engine import Trace
from nmtcore.inference.probe import compute_relative_error
from nmtcore.inference.search_options import SearchOptions
from nmtcore.model.config import Architecture
from nmtcore.model.weights import get_weight_shapes
from tests.support.builders import (
    BOS_ID,
    PAD_ID,
    create_random_ids,
    create_random_weights,
    create_small_config,
)
from torchnmt.runtime.inference_module import resolve_options

# The last two rows: a sentence with an all-padding source, and a row that is all padding.
SOURCE = create_random_ids([13, 1, 7, 0, 0], seed=1)
TARGET = create_random_ids([5, 11, 1, 4, 0], seed=2)


def test_the_variants_cover_every_option(variants):
    size_options = {"width", "feed_forward_width", "max_positions", "dropout", "attention_dropout"}
    for name, field in Architecture.model_fields.items():
        values = {variant.get(name, field.default) for variant in variants.values()}
        if typing.get_origin(field.annotation) is typing.Literal:
            assert values == set(typing.get_args(field.annotation)), name
        assert len(values) > 1 or name in size_options, name


def test_both_twins_have_exactly_the_canonical_parameters(twins):
    tokens = jaxnmt.model.transformer.build_tokens(jnp.asarray(SOURCE), PAD_ID)
    declared_params = jax.eval_shape(twins.jax.model.init, jax.random.key(0), tokens, tokens)["params"]
    jax_result = jaxnmt.model.params.params_to_weights(
        jax.tree.map(lambda leaf: np.empty(leaf.shape), declared_params)
    )
    torch_result = dict(torchnmt.model.transformer.Transformer(twins.config).named_parameters())
    for parameters in (jax_result, torch_result):
        shapes = {name: tuple(value.shape) for name, value in parameters.items()}
        assert shapes == get_weight_shapes(twins.config)


def test_jax_to_torch_and_back_is_lossless(twins):
    module = torchnmt.model.params.weights_to_module(
        twins.config, jaxnmt.model.params.params_to_weights(twins.jax.params)
    )
    weights = {name: parameter.detach().numpy() for name, parameter in module.named_parameters()}
    round_trip_params = jaxnmt.model.params.weights_to_params(weights)
    assert jax.tree.all(jax.tree.map(np.array_equal, round_trip_params, twins.jax.params))


def test_position_tables_are_equal_and_follow_the_paper(default_twins):
    twins = default_twins
    width = twins.config.width
    positions = np.arange(5000)
    jax_result = twins.jax.model.bind({"params": twins.jax.params}).embeddings.add_positions(
        jnp.zeros(1), positions
    )
    for engine in (twins.torch, twins.script):
        indices = torch.tensor(positions, device=engine.module.never_generated.device)
        torch_result = engine.module.model.embeddings.add_positions(indices.new_zeros(1), indices)
        np.testing.assert_array_equal(torch_result.cpu(), jax_result)
    for column in range(width):
        wave = np.cos if column % 2 else np.sin
        np.testing.assert_allclose(
            jax_result[:, column], wave(positions / 10000 ** (column // 2 * 2 / width)), atol=1e-7
        )


def test_attention_maps_encoder_states_and_logits_match(twins):
    jax_trace = twins.jax.trace(SOURCE, TARGET)
    for engine in (twins.torch, twins.script):
        for name, actual, expected in zip(
            Trace._fields, engine.trace(SOURCE, TARGET), jax_trace, strict=True
        ):
            assert np.isfinite(expected).all(), name
            assert compute_relative_error(actual, expected) < 1e-5, name


def test_fused_attention_gives_the_same_scores(twins):
    expected = twins.jax.score(SOURCE[:3], TARGET[:3])
    for engine in (twins.torch, twins.script):
        assert compute_relative_error(engine.score(SOURCE[:3], TARGET[:3]), expected) < 1e-5


def test_loss_and_gradients_match(twins):
    batch = Batch(
        *(jaxnmt.model.transformer.build_tokens(jnp.asarray(ids), PAD_ID) for ids in (SOURCE, TARGET))
    )
    compute_loss_and_gradients = jax.jit(jax.value_and_grad(compute_summed_loss), static_argnums=(1, 3))
    expected_loss, expected = compute_loss_and_gradients(
        twins.jax.params, twins.jax.model, batch, Objective(0.1), None
    )

    module = torchnmt.model.params.weights_to_module(twins.config, twins.weights)
    source, target = (
        torchnmt.model.transformer.build_tokens(torch.tensor(ids), PAD_ID) for ids in (SOURCE, TARGET)
    )
    logits = module(source, target).logits
    loss = F.cross_entropy(logits.mT, target.ids, ignore_index=PAD_ID, label_smoothing=0.1, reduction="sum")
    loss.backward()

    assert loss.item() == pytest.approx(float(expected_loss), rel=1e-5)
    for name, gradient in jaxnmt.model.params.params_to_weights(expected).items():
        assert np.isfinite(gradient).all(), name
        assert compute_relative_error(module.get_parameter(name).grad.numpy(), gradient) < 1e-4, name


def test_cached_decoding_equals_uncached(twins):
    source, target = SOURCE[:3], create_random_ids([70, 70, 70])  # long enough for the cache to grow twice
    input_ids = np.pad(target, ((0, 0), (1, 0)), constant_values=BOS_ID)[:, :-1, None]
    expected = twins.jax.trace(source, target).logits

    model, variables = twins.jax.model, {"params": twins.jax.params}
    apply = jax.jit(model.apply, static_argnames=("method", "beam_size"))
    source_tokens = jaxnmt.model.transformer.build_tokens(jnp.asarray(source), PAD_ID)
    cache = apply(variables, source_tokens, beam_size=1, method="init_cache")
    step_logits = []
    for position in range(target.shape[1]):
        if is_cache_full(cache, twins.config.max_cache_length):
            cache = grow_cache(cache, twins.config.max_cache_length)
        logits, cache = apply(variables, input_ids[:, position], cache, method="step")
        step_logits.append(logits)
    assert compute_relative_error(np.concatenate(step_logits, 1), expected) < 1e-5

    for engine in (twins.torch, twins.kernels):
        module = engine.module
        rows = torch.arange(3, device=module.never_generated.device)
        state = module.init_state(3, 1)
        module.admit(state, rows, torch.tensor(source).to(rows), resolve_options(SearchOptions(beam=1)), None)
        step_logits = []
        for position in range(target.shape[1]):
            state.last_tokens.copy_(torch.tensor(input_ids[:, position]))
            state.positions.fill_(position)
            state.update_counts()
            module.reserve_step(state)
            step_logits.append(module.compute_logits(state, rows, rows)[:, None].cpu())
        assert compute_relative_error(np.concatenate(step_logits, 1), expected) < 1e-5


def test_the_decoder_is_causal(twins):
    target = create_random_ids([11])
    changed = target.copy()
    changed[0, 5] += 1
    before, after = (twins.torch.trace(SOURCE[:1], ids).logits[0] for ids in (target, changed))
    np.testing.assert_array_equal(before[:6], after[:6])
    assert not np.allclose(before[6], after[6])


def test_packed_and_unpacked_sentences_have_equal_logits(twins):
    lengths = {"source": [9, 30, 2, 70, 14, 40], "target": [12, 3, 25, 66, 50, 8]}
    source, target = (create_random_ids(lengths[side], seed=len(side)) for side in lengths)
    sides = [
        TokenSequences.from_lengths(ids[ids != PAD_ID], (ids != PAD_ID).sum(1)) for ids in (source, target)
    ]
    packer = BatchPacker(PAD_ID, batch_tokens=256)
    (plan,) = packer.plan_batches(TokenStore(*sides))
    batch = packer.build_batch(TokenStore(*sides), plan)
    unpacked_logits = twins.torch.trace(source, target).logits

    jax_result = jax.jit(twins.jax.model.apply)(
        {"params": twins.jax.params}, *(jaxnmt.model.transformer.Tokens(*side) for side in batch.sides)
    )
    module = torchnmt.model.params.weights_to_module(twins.config, twins.weights).requires_grad_(False)
    torch_result = module(
        *(torchnmt.model.transformer.Tokens(*(torch.tensor(x).long() for x in side)) for side in batch.sides)
    )
    for logits in (np.asarray(jax_result.logits), torch_result.logits.numpy()):
        for row, pairs in enumerate(plan.rows):
            for segment, pair in enumerate(pairs, 1):
                packed = logits[row, batch.target.segments[row] == segment]
                assert compute_relative_error(packed, unpacked_logits[pair, : lengths["target"][pair]]) < 1e-5


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1e-3), (0.125, 1e-2)])
def test_layer_norm_matches_on_low_variance_input(mean, std):
    config = create_small_config()
    x = np.random.default_rng(0).normal(mean, std, (8, 16)).astype(np.float32)
    parameters = {"gain": np.ones(16, np.float32), "bias": np.zeros(16, np.float32)}
    module = torchnmt.model.modules.Norm(config).requires_grad_(False)
    module.load_state_dict({name: torch.tensor(value) for name, value in parameters.items()})
    jax_result = jaxnmt.model.modules.Norm(config).apply({"params": parameters}, x)
    assert compute_relative_error(np.asarray(jax_result), module(torch.tensor(x)).numpy()) < 1e-5


@pytest.mark.parametrize("name", jaxnmt.model.layers.ACTIVATIONS)
def test_activations_match(name):
    x = np.linspace(-6, 6, 241, dtype=np.float32)
    torch_result = torchnmt.model.layers.ACTIVATIONS[name]()(torch.tensor(x))
    np.testing.assert_allclose(jaxnmt.model.layers.ACTIVATIONS[name](x), torch_result, atol=2e-6)


@pytest.mark.parametrize("norm_place", ["pre", "post"])
def test_encoder_layer_matches_torch_transformer_encoder_layer(norm_place):
    config = create_small_config(norm_place=norm_place, encoder_layers=1)
    weights = create_random_weights(config)
    encoder = torchnmt.model.params.weights_to_module(config, weights).encoder
    reference_layer = torch.nn.TransformerEncoderLayer(
        16, 2, 24, 0.0, batch_first=True, norm_first=norm_place == "pre"
    )
    name_prefixes = {
        "self_attn.in_proj_": "self_attention.query_key_value.",
        "self_attn.out_proj.": "self_attention.output.",
        "linear1.": "feed_forward.expand.",
        "linear2.": "feed_forward.contract.",
        "norm1.": "self_residual.norm.",
        "norm2.": "feed_forward_residual.norm.",
    }
    state_dict = {}
    for reference_prefix, prefix in name_prefixes.items():
        weight_name = "gain" if "norm" in prefix else "weight"
        state_dict[reference_prefix + "weight"] = encoder.layers[0].get_parameter(prefix + weight_name)
        state_dict[reference_prefix + "bias"] = encoder.layers[0].get_parameter(prefix + "bias")
    reference_layer.load_state_dict(state_dict)
    x = torch.randn(3, 13, 16, generator=torch.manual_seed(0))
    is_token = torch.tensor(SOURCE[:3] != PAD_ID)
    expected = encoder.final_norm(reference_layer(x, src_key_padding_mask=~is_token))
    torch.testing.assert_close(encoder(x, is_token.long(), False)[0][is_token], expected[is_token])
