"""Each Numba kernel matches its Torch reference, at sizes that are not multiples of a vector or a tile."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nmtcore.inference.search_options import SearchOptions
from tests.support.builders import (
    ARCHITECTURE_VARIANTS,
    create_random_ids,
    create_random_weights,
    create_small_config,
    remove_padding,
)
from tests.support.engines import create_reference_engine, create_runtime_engine
from torchnmt.model.layers import ACTIVATIONS
from torchnmt.model.matmul import pack_matrix, project
from torchnmt.model.modules import Norm
from torchnmt.ops.cpu import jit
from torchnmt.ops.cpu.matmul import pack_panels
from torchnmt.ops.cpu.program import Recorder, project_panels, run_on_tensor
from torchnmt.runtime import kernel_module
from torchnmt.runtime.inference_module import resolve_options
from torchnmt.runtime.quantization import quantize_matrix

pytestmark = pytest.mark.skipif(not jit.IS_SUPPORTED, reason="needs a CPU with AVX2")

SEEDS = st.integers(0, 2**31)
ROW_COUNTS = st.one_of(st.integers(1, 14), st.sampled_from([191, 193, 400]))
WIDTHS = st.one_of(st.integers(1, 70), st.sampled_from([128, 257, 1030]))


def run_recorded(function, x):
    recorder = Recorder()
    function(recorder.create_operand(x.size(1)))
    return run_on_tensor(recorder.finish(), x)


@given(ROW_COUNTS, WIDTHS, WIDTHS, st.sampled_from(["float32", "bf16", "int8"]), st.booleans(), SEEDS)
def test_linear(row_count, in_features, out_features, precision, has_bias, seed):
    torch.manual_seed(seed)
    x = torch.randn(row_count, in_features) * torch.logspace(-3, 3, row_count)[:, None]
    values, scales = quantize_matrix(torch.randn(out_features, in_features), precision)
    bias = torch.randn(out_features) if has_bias else None
    matrix = pack_panels(values, scales, bias)
    actual = project_panels(x, matrix)
    if precision == "int8":
        assert torch.equal(actual, project(x, pack_matrix(values, scales, bias)))
    else:
        rounded_x = x.bfloat16() if precision == "bf16" and jit.HAS_BF16 else x
        expected = rounded_x.double() @ values.double().T + (bias if has_bias else 0)
        magnitudes = x.abs() @ values.float().abs().T + (bias.abs() if has_bias else 0)
        assert ((actual - expected).abs() <= 1e-6 * magnitudes).all()
    assert torch.equal(project_panels(x[-1:], matrix), actual[-1:])


def test_int8_sums_do_not_saturate():
    torch.manual_seed(0)
    x, weight = torch.randn(13, 512).sign(), torch.randn(70, 512)
    for matrix in (weight, weight.sign(), weight.abs(), weight**5):
        values, scales = quantize_matrix(matrix, "int8")
        for signs in (x, x.abs()):
            actual = project_panels(signs, pack_panels(values, scales, None))
            torch.testing.assert_close(actual, (signs.long() @ values.long().T) * scales)


@pytest.mark.parametrize("precision", ["float32", "bf16", "int8"])
def test_linear_propagates_nan_to_its_row_only(precision):
    x = torch.ones(2, 40)
    x[0, 33] = torch.nan
    y = project_panels(x, pack_panels(*quantize_matrix(torch.ones(5, 40), precision), None))
    assert y[0].isnan().all() and y[1].isfinite().all()


@given(ROW_COUNTS, WIDTHS, st.sampled_from(["layer", "rms"]), st.sampled_from([1e-3, 1.0, 1e3]), SEEDS)
def test_norm(row_count, half_width, kind, scale, seed):
    torch.manual_seed(seed)
    norm = Norm(create_small_config(width=2 * half_width + 2, norm=kind)).requires_grad_(False)
    for parameter in norm.parameters():
        parameter.normal_()
    x = (torch.randn(row_count, 2 * half_width + 2) + 0.5) * scale
    torch.testing.assert_close(run_recorded(norm, x), norm(x))


@given(WIDTHS, st.sampled_from(list(ACTIVATIONS)), st.sampled_from([0.01, 3.0, 1e4]), SEEDS)
def test_activation_and_gate(width, name, scale, seed):
    torch.manual_seed(seed)
    activation, x = ACTIVATIONS[name](), torch.randn(5, 2 * width) * scale
    x[:, width:].clamp_(-1, 1)

    def apply_gate(x):
        gate, hidden = x.chunk(2, -1)
        return activation(gate) * hidden

    recorder = Recorder()
    operand = recorder.create_operand(2 * width)
    apply_gate(operand * 0.5)
    torch.testing.assert_close(run_on_tensor(recorder.finish(), x), apply_gate(x * 0.5), rtol=1e-5, atol=2e-6)


@st.composite
def create_models(draw):
    """A config and its weights. The sizes are odd, and span several vectors and vocabulary blocks."""
    variant = draw(st.sampled_from([name for name in ARCHITECTURE_VARIANTS if name != "linear"]))
    size = draw(st.sampled_from([9, 70, 1100]))
    options = ARCHITECTURE_VARIANTS[variant] | {
        "width": draw(st.sampled_from([6, 34, 64])),
        "heads": draw(st.integers(1, 3)),
        "head_width": draw(st.sampled_from([1, 7, 16, 40])),
        "feed_forward_width": draw(st.sampled_from([5, 67])),
        "shortlist": draw(st.sampled_from([(), (3, *range(4, size, 2))])),
    }
    config = create_small_config(size, **options)
    return config, create_random_weights(config, draw(SEEDS))


def admit_sources(module, source, options):
    state = module.init_state(len(source), options.beam_size)
    module.admit(state, torch.arange(len(source)), torch.tensor(source), options, None)
    return state


@settings(max_examples=30)
@given(create_models(), st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_embedding_and_attention(model, lengths):
    """The encoder's keys and values, and the decoder's logits at several positions, on the same beams."""
    source = create_random_ids(lengths, model[0].vocabulary.source_size)
    options = resolve_options(SearchOptions(temperature=1.0))
    modules = [create(*model).module for create in (create_runtime_engine, create_reference_engine)]
    states = [admit_sources(module, source, options) for module in modules]
    actual, expected = (state.cache.cross_kv.data[:, :, 1 : 1 + sum(lengths)] for state in states)
    actual = actual[:, 0, :, :, : model[0].head_size].transpose(1, 2)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    rows = torch.arange(len(source))
    for position in range(20):
        logits = []
        for module, state in zip(modules, states, strict=True):
            state.positions.fill_(position)
            state.last_tokens.fill_(4 + position % 5)
            state.update_counts()
            module.reserve_step(state)
            logits.append(module.compute_logits(state, rows, rows))
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@given(
    create_models(),
    st.lists(st.integers(0, 20), min_size=1, max_size=5).filter(any),
    st.sampled_from([1, 2, 5, 12]),
    st.sampled_from([0.0, 0.6]),
    st.sampled_from([-0.5, 0.0, 1.0, 2.0]),
    st.sampled_from(["heuristic", "exact"]),
)
def test_top_log_probs_and_beam_update(model, lengths, beam, prune, length_penalty, stop):
    """After every step, the kernels' state equals that of the Torch rules on the same logits."""
    source = create_random_ids(lengths, model[0].vocabulary.source_size)
    options = resolve_options(
        SearchOptions(beam=beam, prune=prune, length_penalty=length_penalty, stop=stop, max_length_ratio=0.3)
    )
    module = create_runtime_engine(*model).module
    actual, expected = (admit_sources(module, source, options) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_module, "MULTIPLICATIONS_PER_CALL", 0)  # One step for each call.
        while expected.row_count:
            module.step(actual, options)
            super(kernel_module.KernelModule, module).step(expected, options)
            for name in ("positions", "live_log_probs", "finished_scores", "finished_ids"):
                torch.testing.assert_close(getattr(actual, name), getattr(expected, name))
            is_live = expected.live_log_probs.isfinite()
            assert torch.equal(actual.live_ids[is_live], expected.live_ids[is_live])
            assert torch.equal(actual.cache.self_kv.entries, expected.cache.self_kv.entries)
            assert (actual.row_count, actual.active_count) == (expected.row_count, expected.active_count)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), ("int8", 0.05)])
def test_low_precision_search_scores_match_the_reference(precision, tolerance):
    """This covers the tables' lookups and the float16 cache. Teacher forcing makes near ties irrelevant."""
    config = create_small_config(300, width=66, heads=3, positions="both")
    weights, source = create_random_weights(config), create_random_ids([30, 4, 17], 300)
    options = SearchOptions(beam=3, length_penalty=1, max_length_ratio=1)
    ids, scores = create_runtime_engine(config, weights, precision).search(source, options)
    log_probs = create_reference_engine(config, weights, precision).score(source, ids[:, 0])
    lengths = list(map(len, remove_padding(ids[:, 0])))
    np.testing.assert_allclose(scores[:, 0], log_probs.sum(1) / lengths, atol=tolerance)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_diverged_model_returns_no_hypothesis(precision):
    config = create_small_config()
    weights = create_random_weights(config)
    weights["decoder.final_norm.gain"][0] = np.nan
    _, scores = create_runtime_engine(config, weights, precision).search(
        create_random_ids([5]), SearchOptions()
    )
    assert not np.isfinite(scores).any()
